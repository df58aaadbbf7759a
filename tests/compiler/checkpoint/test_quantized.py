"""Each quantized layout decodes to known values, by both decoders, and anything else is refused by name."""

import pytest
import torch
from safetensors.torch import load_file

from llmc.compiler.checkpoint import open_checkpoint
from llmc.compiler.checkpoint.quantized import PackedTensor
from llmc.errors import InputError, UnsupportedError
from llmc.verification.plain_decoding import plain_values
from tests.support.quantized_checkpoints import Bitsandbytes, Float4, Float8, Integers, quantized_model, save

UP = "model.layers.0.mlp.up_proj"
SCHEMES = [
    *(
        Integers(layout, symmetric=flag)
        for layout in ("gptq", "gptq_v2", "awq", "compressed-tensors")
        for flag in (0, 1)
    ),
    *(Integers(layout, act_order=True) for layout in ("gptq", "compressed-tensors")),
    *(Integers(layout, bits=8, group_size=-1) for layout in ("gptq", "compressed-tensors")),
    Integers("gptq", group_size=48),
    *(Float8(block) for block in (None, (1, 0), (24, 48))),
    *(Float4(kind) for kind in ("mxfp4", "nvfp4", "modelopt")),
    *(Bitsandbytes(kind) for kind in ("plain", "nested", "int8")),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_both_decoders_give_the_values_of_any_rows(tmp_path, scheme):
    model = quantized_model(tmp_path, scheme, num_hidden_layers=1)
    tensors, expected = open_checkpoint(model.folder).tensors, load_file(model.twin / "model.safetensors")
    packed = [tensor for tensor in tensors.values() if isinstance(tensor, PackedTensor)]
    assert len(packed) == 7
    for tensor in packed:
        for rows in ((0, tensor.shape[0]), (3, 4), (13, 27)):
            for values in (tensor.read(*rows), plain_values(tensor, *rows)):
                torch.testing.assert_close(values, expected[tensor.name][slice(*rows)], rtol=1e-6, atol=0)


def test_stacked_mxfp4_decodes_as_transformers_does(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = quantized_model(tmp_path, Float4("mxfp4"), num_hidden_layers=1).folder
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (3, 10, 2), dtype=torch.uint8)
    save(
        folder, {"down_proj_blocks": blocks, "down_proj_scales": scales}, quantization_config={"quant_method": "mxfp4"}
    )
    tensor = open_checkpoint(folder).tensors["down_proj"]
    expected = convert_moe_packed_tensors(blocks, scales).float()
    assert torch.equal(tensor.read(), expected)
    assert torch.equal(plain_values(tensor, 1, 3), expected[1:])


COMPRESSED = Integers("compressed-tensors").config()
ONLINE = {"config_groups": {"R4": {"apply": [{"targets": ["down_proj"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "aqlm"}, "quantized with aqlm"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ weights with bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "gptq", "bits": [4]}, r"bits \[4\]"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "version 'gemv'"),
        ({"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round:llm_compressor"}, "packing_format"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'w4a8_awq'"),
        (COMPRESSED | {"format": "marlin-24"}, "format 'marlin-24'"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (COMPRESSED | {"transform_config": ONLINE}, "location 'input'"),
        (COMPRESSED | {"quantization_status": "calibration"}, "quantization_status 'calibration'"),
        (COMPRESSED | {"config_groups": "all"}, "config_groups 'all'"),
    ],
)
def test_an_unknown_scheme_or_variant_is_refused_by_name(tmp_path, settings, named):
    (tmp_path / "config.json").write_text("{}")
    save(tmp_path, quantization_config=settings)
    with pytest.raises(UnsupportedError, match=named):
        open_checkpoint(tmp_path, require_weights=False)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{UP}.qzeros": None}, "up_proj.qzeros is missing"),
        ({f"{UP}.scales": torch.ones(2, 120)}, "does not fit the quantization"),
        ({f"{UP}.pre_quant_scale": torch.ones(64)}, "has the tensor .*pre_quant_scale"),
        ({"model.layers.0.mlp.act.scales": torch.ones(64)}, "scaled activation functions"),
        ({"model.layers.0.mlp.gelu_impl.scales": torch.ones(64)}, "scaled activation functions"),
        ({f"{UP}.qzeros": torch.full((2, 16), -0x77777778, dtype=torch.int32)}, "declares symmetric weights"),
        ({f"{UP}.g_idx": torch.arange(64).int() % 2}, "g_idx does not give the groups"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tmp_path, changes, named):
    folder = quantized_model(tmp_path, Integers("gptq", symmetric=True), num_hidden_layers=1).folder
    tensors = load_file(folder / "model.safetensors") | changes
    save(folder, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    with pytest.raises(InputError, match=named):
        open_checkpoint(folder).tensors[f"{UP}.weight"].read()


def test_packed_tensors_without_a_quantization_config_are_named(tmp_path):
    folder = quantized_model(tmp_path, Integers("gptq"), num_hidden_layers=1).folder
    save(folder, quantization_config=None)
    with pytest.raises(InputError, match=r"qweight is quantized, and config\.json does not say how"):
        open_checkpoint(folder)
