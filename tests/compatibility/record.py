"""Records a release for the compatibility tests: its API, and a tiny bundle of each target with its logits.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/compatibility/record.py tests/compatibility/releases/COMMIT
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from surface import describe

import llmc
from tests.support.families import family_model

# A sliding window and two cache sizes reach every kind of graph input.
BUNDLES = {
    "onnx": {"precision": "A16W4"},
    "openvino": {"precision": "A16W4"},
    "qnn": {"precision": "A16W8", "calibration_tokens": 1024},
    "executorch": {"precision": "A16W8", "calibration_tokens": 1024},
    "onnx-genai": {"precision": "A16W8"},
    "openvino-genai": {"precision": "A16W8"},
}
SHAPES = "8t16c,8t32c,1t32c"
IDS = np.random.default_rng(0).integers(298, size=27).tolist()


def record(folder):
    folder.mkdir(parents=True)
    (folder / "api.json").write_text(json.dumps(describe(), indent=1) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        source = family_model(Path(scratch, "tiny-gemma3"), "gemma3", hidden_size=32, intermediate_size=64, head_dim=16)
        for target, options in BUNDLES.items():
            output = Path(scratch, target)
            llmc.export(source, output=output, targets=target, shapes=SHAPES, chunks=2, method="rtn", **options)
            results = {"ids": IDS}
            for graphs in ("default", "static"):
                with llmc.load(output, static=graphs == "static", threads=1) as session:
                    results[graphs] = session.logits(IDS)
            np.savez_compressed(folder / f"{target}.npz", **results)
            shutil.make_archive(str(folder / target), "zip", output)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
