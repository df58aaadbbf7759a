"""Traces and exports tiny models, and compares them with transformers."""

import json

import numpy as np
from safetensors.torch import load_file, save_file

import llmc
from llmc.compiler.checkpoint import open_checkpoint
from llmc.compiler.interpreter import run_program
from llmc.compiler.trace import SourceNetwork, trace
from tests.support.models import reference_logits
from tests.support.programs import random_ids

IDS = [0, *random_ids(26)]
TOLERANCE = 1e-4


def traced(folder, positions=32, preferred=0, **source):
    return trace(SourceNetwork(open_checkpoint(folder), str, **source), positions, preferred)


def assert_interpreted_as_transformers(folder, program=None, ids=IDS):
    logits = run_program(program or traced(folder).program, ids)
    np.testing.assert_allclose(logits, reference_logits(folder, ids), atol=TOLERANCE)


def export_fp32(folder, **options):
    """The bundle's folder, which is beside the model's."""
    options = {"output": folder.with_name(f"{folder.name}-bundle"), "shapes": "8t32c,1t32c", "verify": False} | options
    return llmc.export(folder, precision="FP32", **options).path


def assert_runs_as_transformers(bundle, folder, target="onnx", ids=IDS):
    logits = llmc.load(bundle, target=target, threads=1).logits(ids)
    np.testing.assert_allclose(logits, reference_logits(folder, ids), atol=TOLERANCE)


def edit_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in removed} | changes))


def edit_tensors(folder, edit):
    """`edit` changes the dict of tensors in place, or returns another."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edited = edit(tensors)
    save_file(edited if isinstance(edited, dict) else tensors, folder / "model.safetensors", {"format": "pt"})
