import numpy as np
import pytest
import torch

import llmc
from llmc.compiler.checkpoint import StoredTensor, open_checkpoint
from llmc.compiler.interpreter import run_graph
from llmc.compiler.trace import SourceNetwork
from llmc.errors import InputError
from llmc.verification.reference import Reference
from tests.support.families import MIXTURES, family_model
from tests.support.models import reference_logits, tiny_model
from tests.support.programs import fused_program, random_ids
from tests.support.tracing import IDS, TOLERANCE, assert_interpreted_as_transformers, edit_tensors, traced


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_matches_transformers_on_a_text_that_uses_every_expert(tmp_path, family):
    folder, ids, used = family_model(tmp_path, family), random_ids(250), []
    program = traced(folder, 250).program
    assert_interpreted_as_transformers(folder, program, ids)
    experts = {node.inputs[1]: node.experts for node in program.find("expert_sum")}

    def count(node, value):
        if node in experts:
            used.append(len(value.unique()) == experts[node])

    run_graph(program.graph, torch.tensor(ids), observe=count)
    assert used == [True, True]
    reference = Reference(SourceNetwork(open_checkpoint(folder), str))
    streamed = reference.logits(reference.run(torch.tensor([IDS])).final, 0, reference.vocabulary)
    np.testing.assert_allclose(streamed, reference_logits(folder, IDS), atol=TOLERANCE)


def test_llama_4_gets_rope_from_complex_numbers_and_only_its_chosen_experts(tmp_path):
    sizes = {"intermediate_size_mlp": 64, "num_local_experts": 4, "no_rope_layers": [1, 0]}
    folder = tiny_model(tmp_path, "llama4_text", **sizes)
    program = fused_program(folder)
    assert_interpreted_as_transformers(folder, program)
    assert [node.attrs["interleaved"] for node in program.find("rope")] == [True, True]
    assert [node.shape[0] for node in program.find("expert_linear")] == [1] * 4


@pytest.mark.parametrize("family", ["granitemoe", "qwen2_moe", "gpt_oss"])
def test_an_export_never_reads_a_layers_whole_stack(tmp_path, monkeypatch, family):
    folder, read, shares = family_model(tmp_path / "model", family), StoredTensor.read, []

    def recording(tensor, *rows):
        values = read(tensor, *rows)
        if len(tensor.shape) == 3:
            shares.append(len(values))
        return values

    stack = torch.stack
    monkeypatch.setattr(StoredTensor, "read", recording)
    monkeypatch.setattr("llmc.compiler.weights.stacks.TILE_ELEMENTS", 1)
    monkeypatch.setattr(
        "llmc.compiler.weights.StackedWeight.read_rows",
        lambda self, start, stop: shares.append(stop - start) or stack([x.read() for x in self.sources[start:stop]]),
    )
    llmc.export(folder, output=tmp_path / "out", precision="A8W4", shapes="8t32c", calibration_tokens=2048)
    assert set(shares) == {1}


def test_a_missing_expert_is_named(tmp_path):
    folder = family_model(tmp_path, "qwen2_moe")
    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if "layers.1.mlp.experts.3." not in k})
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.experts.*\[11, "):
        traced(folder)
