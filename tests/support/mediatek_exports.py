"""Exports tiny models to `mediatek`, lowering in the test's own process."""

from dataclasses import replace

import pytest

import llmc
from llmc.targets.mediatek import TARGET


def export(model, output, **options):
    """Each worker spends seconds on imports, which a test of what is lowered need not pay."""
    job = TARGET._job
    defaults = {"precision": "FP32", "shapes": "8t64c,1t64c", "chunks": 2}
    if options.get("precision", "FP32").startswith("A16"):
        defaults |= {"method": "rtn", "calibration_tokens": 512}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TARGET, "_job", lambda *args: replace(job(*args), isolated=False))
        return llmc.export(model, output=output, targets="mediatek", **defaults | options)
