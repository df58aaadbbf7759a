import pytest

import llmc
from llmc.targets.openvino.compression import quantize
from tests.support.models import reference_logits, tiny_model
from tests.support.programs import bundle_files, divergence, random_ids

OPTIONS = {
    "targets": "openvino",
    "shapes": "8t64c",
    "calibration_tokens": 1024,
    "calibration_window": 64,
    "force": True,
}


def loss(folder, bundle):
    session, texts = llmc.load(bundle), [random_ids(64, seed) for seed in range(4)]
    return sum(divergence(reference_logits(folder, ids), session.logits(ids)) for ids in texts) / len(texts)


@pytest.mark.parametrize(
    ("family", "config", "settings", "storage"),
    [
        ("llama", {}, {"group_size": 32}, "i4g32"),
        ("llama", {}, {"weight_format": "nf4", "group_size": "channel"}, "nf4"),
        ("gpt_neox", {"hidden_act": "gelu"}, {"weight_format": "nf4", "group_size": 32}, "nf4g32"),
    ],
)
def test_nncf_s_weights_reach_the_engine(tmp_path, capsys, family, config, settings, storage):
    """The export's own verification holds the engine to the integers that were read back."""
    folder = tiny_model(tmp_path / "model", family, num_hidden_layers=1, **config)
    bundle = llmc.export(folder, output=tmp_path / "out", method="nncf", **settings, **OPTIONS)
    assert set(bundle.report["layers"][0]["formats"].values()) == {storage}
    assert not capsys.readouterr().out
    plain = llmc.export(folder, output=tmp_path / "plain", method="rtn", group_size=settings["group_size"], **OPTIONS)
    assert loss(folder, bundle) < 1.3 * loss(folder, plain)


def test_finished_layers_come_from_the_cache(tmp_path, monkeypatch):
    folder = tiny_model(tmp_path / "model")
    options = {"output": tmp_path / "out", "method": "nncf", "verify": False, **OPTIONS}
    first = bundle_files(llmc.export(folder, **options).path)
    monkeypatch.setattr(quantize, "compress", lambda *_: pytest.fail("NNCF ran again"))
    assert bundle_files(llmc.export(folder, **options).path) == first


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "nncf", "group_size": 32}, "down_proj is 172 wide"),
        ({"method": "nncf", "precision": "A16W8"}, "has none"),
        ({"weight_format": "nf4"}, "--method nncf"),
        ({"method": "nncf", "weight_format": "nf4", "socs": "npu3720"}, "from npu4000 on"),
    ],
)
def test_what_nncf_cannot_do_is_refused(tmp_path, settings, message):
    with pytest.raises(llmc.InputError, match=message):
        llmc.export(tiny_model(tmp_path / "model", intermediate_size=172), dry_run=True, **settings, **OPTIONS)
