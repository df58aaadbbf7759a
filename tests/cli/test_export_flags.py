import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner

from llmc.cli.export import command
from llmc.cli.main import main
from llmc.inputs.options import make_options, option_keys


@pytest.fixture
def parse(monkeypatch):
    """The options that a command line hands to the exporter."""
    calls = []
    recorder = SimpleNamespace(run_and_report=lambda options, as_json: calls.append(options))
    monkeypatch.setitem(sys.modules, "llmc.cli.export_summary", recorder)

    def parse(line):
        result = CliRunner().invoke(main, ["export", *shlex.split(line)])
        assert result.exit_code == 0, result.output
        return calls.pop()

    return parse


def test_every_option_has_a_flag():
    assert {parameter.name for parameter in command.params} >= set(option_keys())


def test_flags_give_what_keywords_give(parse):
    options = parse(
        "m --revision v1 --trust-remote-code -o out --force -t qnn -t executorch -p a8w4 --method gptq --group-size 64 "
        "-d a.txt --calibration-tokens 512 --calibration-window 64 --calibration-device cuda --preformatter p.json "
        "--no-rotate --max-size 92MB --max-kl 0.1 -n 3 --shapes 8t32c,1t32c --soc sm8650 --soc sm8750 "
        "--no-share-weights --delegate a:b --max-memory '2 GiB' --jobs 2 --job-timeout 1h --ray auto --dry-run "
        "--dump-ir ir --override '*.v_proj=int8' --override lm_head=fp16 --pass a:B"
    )
    assert options == make_options(
        model="m",
        revision="v1",
        trust_remote_code=True,
        output="out",
        force=True,
        targets=["qnn", "executorch"],
        precision="A8W4",
        method="gptq",
        group_size=64,
        calibration="a.txt",
        calibration_tokens=512,
        calibration_window=64,
        calibration_device="cuda",
        preformatter="p.json",
        rotate=False,
        max_size=92_000_000,
        max_kl=0.1,
        chunks=3,
        shapes=["8t32c", "1t32c"],
        socs=["sm8650", "sm8750"],
        share_weights=False,
        delegate="a:b",
        max_memory=2**31,
        jobs=2,
        job_timeout=3600,
        ray="auto",
        dry_run=True,
        dump_ir="ir",
        overrides={"*.v_proj": 8, "lm_head": 16},
        passes=["a:B"],
    )


@pytest.mark.parametrize(
    "line",
    [
        "m/config.json --num_chunks 7 --dataset a.txt -shapes 128t512c 1t512c",
        "-shapes 128T512C 1t512c m/config.json -n 7 -d a.txt",
        "m/config.json --shapes 128t512c, 1t512c --chunks 7 --calibration a.txt",
        "m/config.json --shapes=128t512c 1t512c -n7 -d a.txt",
        "m/config.json --shapes 128t512c --shapes 1t512c -n 7 -d a.txt",
    ],
)
def test_mediatek_spellings(parse, line):
    assert parse(line) == make_options(model="m/config.json", chunks=7, calibration="a.txt", shapes="128t512c,1t512c")


def test_only_the_flags_that_are_given_override_a_recipe(parse, tmp_path):
    recipe = tmp_path / "r.yaml"
    recipe.write_text("model: m\ntargets: qnn\nforce: true\nverify: false\nshare_weights: false\nrotate: true")
    assert parse(f"-r {recipe}") == make_options(recipe)
    assert parse(f"other -r {recipe} --verify") == make_options(recipe, model="other", verify=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [("", "No model"), ("m -p int3", "not a precision"), ("m -shapes 8t32c 1x32", "'1x32' is not a shape")],
)
def test_bad_flags_exit_with_2_and_one_line(line, message):
    result = CliRunner().invoke(main, ["export", *line.split()])
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_the_light_commands_import_nothing_heavy():
    script = """
import sys, llmc.cli.export, llmc.cli.recipes, llmc.cli.cache
assert not {"pydantic", "yaml", "filelock"} & set(sys.modules)
import llmc.inputs.options, llmc.compiler.work_cache
assert not {"torch", "numpy", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_manual_lists_every_flag_and_key():
    manual = (Path(__file__).parents[2] / "docs" / "options.md").read_text(encoding="utf-8")
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    flags = {flag for option in options for flag in option.opts + option.secondary_opts} - {"--debug"}
    assert [name for name in [*flags, *option_keys()] if f"`{name}" not in manual] == []
