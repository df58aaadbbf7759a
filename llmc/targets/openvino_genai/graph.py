"""The one graph that `LLMPipeline` loads."""

from __future__ import annotations

from llmc.bundle.ports import Interface
from llmc.compiler.ir import Program
from llmc.targets.openvino.arithmetic import MASKED_IN_FLOAT16
from llmc.targets.openvino.builder import IrBuilder
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.openvino.rules import RULES
from llmc.targets.openvino.stateful_graph import StateCache, pageable
from llmc.targets.weight_files import WeightFiles


def pipeline_graph(program: Program, interface: Interface, builder: IrBuilder, files: WeightFiles) -> None:
    """It gives every row of logits. The pipeline finds the last matrix product and cuts the rows itself."""
    cache = StateCache(builder, files, interface, MASKED_IN_FLOAT16)
    ids = cache.ids
    if not pageable(program):
        # The pipeline tries paged attention first, which would silently drop a sliding window. It falls back on this
        # graph as it is when something besides attention reads the mask: here, to zero the ids of padding.
        ids = builder.op("Multiply", ids, cache.own_slots(cache.live))
    builder.output("logits", Lowering(RULES, builder, files, cache).run(program.graph, ids))
