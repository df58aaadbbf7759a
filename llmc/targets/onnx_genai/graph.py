"""The whole model behind the inputs and outputs that onnxruntime-genai expects. Batches are padded on the right."""

import numpy as np

from llmc.compiler.ir import Program
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.onnx.graphs import lower_body, lower_head
from llmc.targets.onnx.lowering import Lowering
from llmc.targets.onnx.rules import RULES
from llmc.targets.weight_files import WeightFiles


def decoder_graph(program: Program, files: WeightFiles, int8_activations: bool) -> OnnxBuilder:
    """It gives the logits of the last K tokens, K being the mask's largest value: 1, but for llmc's own `logits`."""
    builder = OnnxBuilder("model")
    op, constant = builder.op, builder.constant
    ids = builder.input("input_ids", np.int64, ["batch", "tokens"])
    mask = builder.input("attention_mask", np.int64, ["batch", "total"])
    tokens, total = (op("Gather", op("Shape", value), constant(1)) for value in (ids, mask))
    live = op("ReduceSum", op("Min", mask, constant(1)), constant([1]))  # [batch, 1]
    start = op("Max", op("Sub", live, tokens), constant(0))

    def positions() -> str:
        return op("Add", start, op("Range", constant(0), tokens, constant(1)))

    def lengths() -> tuple[str, str]:
        return builder.cast(builder.reshape(op("Sub", live, constant(1)), -1), np.int32), builder.cast(total, np.int32)

    def cache(slot: int, role: str, heads: int, size: int) -> tuple[str, str]:
        past = builder.input(f"past_key_values.{slot}.{role}", np.float32, ["batch", heads, "past", size])
        return past, builder.output(f"present.{slot}.{role}", np.float32, ["batch", heads, "present", size])

    lowering = Lowering(RULES, builder, files, int8_activations, positions, lengths, cache)
    kept = op("ReduceMax", mask, keepdims=0)
    rows = op("Add", op("Sub", live, start), op("Range", op("Neg", kept), constant(0), constant(1)))
    indices = op("Unsqueeze", rows, constant([2]))
    last = lower_body(lowering, program, ids, lambda x, _size: op("GatherND", x, indices, batch_dims=1))
    vocabulary = sum(stage.graph.output.size for stage in program.with_role("head"))
    logits = builder.output("logits", np.float32, ["batch", 1, vocabulary])
    builder.node("Identity", [lower_head(lowering, program, last)], [logits])
    return builder
