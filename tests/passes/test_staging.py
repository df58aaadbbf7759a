import pytest
import torch

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.interpreter import run_program
from llmc.compiler.pipeline import Context, run_passes
from llmc.compiler.weights import origin
from llmc.errors import InputError
from llmc.passes.merge_linears import MergeLinears
from llmc.passes.quantize import Formats, Quantize, WeightRule
from llmc.passes.staging import AssignCache, Chunk, Specialize, SplitHead
from llmc.shapes import Shape
from tests.support.models import tiny_model
from tests.support.programs import fused_program, random_ids

IDS = random_ids(12)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"), "qwen2", num_hidden_layers=5, tie_word_embeddings=True)
    return fused_program(folder)


def layers_of(program):
    return [stage.graph.layers for stage in program.with_role("chunk")]


def test_chunks_need_not_divide_the_layers(program):
    chunked = run_passes(program, [Chunk(3)], Context())
    assert layers_of(chunked) == [[0, 1], [2, 3], [4]]
    assert torch.equal(run_program(chunked, IDS), run_program(program, IDS))


def test_more_chunks_than_layers_are_refused(program):
    with pytest.raises(InputError, match=r"5 layers.*6 chunks"):
        run_passes(program, [Chunk(6)], Context())


def test_auto_fits_a_file_limit_and_a_fixed_count_is_refused(program):
    context = Context(Capabilities(max_file_bytes=350_000))
    chunked = run_passes(program, [Chunk()], context)
    assert [stage.weight_bytes <= 350_000 for stage in chunked.with_role("chunk")] == [True] * 3
    with pytest.raises(InputError, match=r"at most 350\.0 kB.*--chunks 3"):
        run_passes(program, [Chunk(2)], context)


def test_head_slices_share_the_embedding_s_storage(program):
    context = Context(Capabilities(head_slice_elements=128 * 64))
    split = run_passes(program, [Chunk(1), SplitHead()], context)
    table = split.find("embedding")[0].weight
    assert [origin(stage.graph.output.weight) for stage in split.with_role("head")] == [
        (table, start) for start in (0, 128, 256)
    ]
    torch.testing.assert_close(run_program(split, IDS), run_program(program, IDS))


def test_specializing_lists_shapes_and_crops_tables(program):
    shapes = (Shape(8, 16), Shape(1, 32))
    staged = run_passes(program, [Chunk(2), SplitHead(), AssignCache(), Specialize(shapes)], Context())
    assert [node.attrs["slot"] for node in staged.find("attention")] == [0, 1, 2, 3, 4]
    assert staged.with_role("chunk")[0].shapes == shapes
    assert Shape(1, 0) in staged.with_role("head")[0].shapes
    (table,) = {node.weights["cos"] for node in staged.find("rope")}
    assert table.rows == 32


def test_only_linears_of_one_storage_are_merged(program):
    quantized = run_passes(program, [Quantize(Formats(4, 32, (WeightRule("layers.0.*.v_proj", 8),)))], Context())
    merged = run_passes(quantized, [MergeLinears()], Context())
    names = [node.module.rpartition(".")[2] for node in merged.find("linear") if node.layer in (0, 1)]
    assert names[:5] == ["q_proj+k_proj", "v_proj", "o_proj", "gate_proj+up_proj", "down_proj"]
    assert names[5] == "q_proj+k_proj+v_proj"
    torch.testing.assert_close(run_program(merged, IDS), run_program(quantized, IDS))
