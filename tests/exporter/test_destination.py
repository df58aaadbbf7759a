import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest

import llmc
from llmc.exporter import destination, driver
from tests.support.models import tiny_model
from tests.support.programs import bundle_files

SMALL = {"shapes": "4t16c", "method": "rtn", "verify": False}


@dataclass
class Earlier:
    model: object
    output: object
    files: dict


@pytest.fixture
def earlier(tmp_path):
    model, output = tiny_model(tmp_path / "model"), tmp_path / "place" / "out"
    llmc.export(model, output=output, **SMALL)
    return Earlier(model, output, bundle_files(output))


@pytest.mark.parametrize("exchange", [True, False])
def test_a_bundle_is_replaced_only_with_force(earlier, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(destination, "_exchange", lambda a, b: False)
    with pytest.raises(llmc.InputError, match="--force"):
        llmc.export(earlier.model, output=earlier.output, precision="A8W8", **SMALL)
    bundle = llmc.export(earlier.model, output=earlier.output, precision="A8W8", force=True, **SMALL)
    assert bundle.manifest.precision == "A8W8"
    assert list(earlier.output.parent.iterdir()) == [earlier.output]


def test_nothing_but_a_bundle_is_ever_replaced(earlier, monkeypatch):
    for output in (earlier.model, earlier.model / "config.json"):
        with pytest.raises(llmc.InputError, match="not a bundle"):
            llmc.export(earlier.model, output=output, force=True, **SMALL)
    monkeypatch.chdir(earlier.output)
    with pytest.raises(llmc.InputError, match="working folder"):
        llmc.export(earlier.model, output=".", force=True, **SMALL)


def test_a_failed_export_leaves_the_earlier_bundle(earlier, monkeypatch):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(driver, "write_report", fill_disk)
    with pytest.raises(llmc.InputError, match="disk filled up"):
        llmc.export(earlier.model, output=earlier.output, precision="A8W8", force=True, **SMALL)
    assert bundle_files(earlier.output) == earlier.files
    assert list(earlier.output.parent.iterdir()) == [earlier.output]


def test_a_killed_export_leaves_the_earlier_bundle_and_its_draft_is_swept(earlier):
    script = (
        "import os, pathlib, signal, sys\n"
        "from llmc.exporter.destination import draft_bundle\n"
        "with draft_bundle(pathlib.Path(sys.argv[1]), force=True) as folder:\n"
        "    (folder / 'half').write_text('written')\n"
        "    os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    assert subprocess.run([sys.executable, "-c", script, earlier.output]).returncode == -signal.SIGKILL
    assert bundle_files(earlier.output) == earlier.files
    assert len(list(earlier.output.parent.iterdir())) > 1
    llmc.export(earlier.model, output=earlier.output, force=True, **SMALL)
    assert list(earlier.output.parent.iterdir()) == [earlier.output]
