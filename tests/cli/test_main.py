import json
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

import llmc
from llmc.cli.common import json_option, print_json
from llmc.cli.main import COMMANDS, main


def invoke(*arguments):
    return CliRunner().invoke(main, arguments)


@pytest.fixture
def failing(monkeypatch):
    """Makes `llmc inspect` raise an error, after printing a result if one is given."""

    def install(error, result=None):
        @click.command()
        @json_option
        def command(as_json):
            if result:
                print_json(result)
            raise error

        monkeypatch.setattr("llmc.cli.inspect.command", command)

    return install


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "llmc", "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "torch", "pydantic", "rich", "tokenizers", "llmc.runtime", "llmc.exporter"}
    assert all(name in done.stdout for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_takes_debug(name):
    result = invoke(name, "--help")
    assert (result.exit_code, "--debug" in result.stdout) == (0, True)


def test_version():
    assert invoke("--version").stdout == f"llmc {llmc.__version__}\n"


def test_a_misspelt_command_gets_a_suggestion():
    result = invoke("exprot")
    assert (result.exit_code, "Did you mean 'export'?" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (llmc.Error("cause"), 1),
        (ZeroDivisionError("cause"), 1),
        (llmc.UnsupportedError("cause"), 2),
        (click.UsageError("cause"), 2),
        (llmc.QualityError("cause"), 3),
    ],
)
def test_an_error_is_one_message_and_an_exit_code(failing, error, status):
    failing(error)
    result = invoke("inspect")
    assert (result.exit_code, result.stdout, result.stderr.count("cause")) == (status, "", 1)
    assert "Traceback" not in result.stderr
    report = json.loads(invoke("inspect", "--json").stdout)
    assert (report["exit_code"], "cause" in report["error"]) == (status, True)
    for arguments in (["--debug", "inspect"], ["inspect", "--debug"]):
        assert "Traceback" in invoke(*arguments).stderr


def test_an_interrupt_exits_quietly(failing):
    failing(KeyboardInterrupt())
    result = invoke("inspect")
    assert (result.exit_code, result.stderr.strip()) == (130, "Interrupted.")


def test_a_failed_check_after_a_result_leaves_one_valid_json_object(failing):
    failing(llmc.QualityError("too far"), {"kl": float("nan")})
    result = invoke("inspect", "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (3, {"kl": None})
