"""The job that compiles `LLMPipeline`'s NPU pipeline ahead of time, to a blob that holds no weights."""

from __future__ import annotations

from functools import partial

from llmc.compiler.ir import Program
from llmc.targets.base import Job
from llmc.targets.openvino.npu import costs
from llmc.targets.openvino.npu.compiler import PROPERTIES, Compiler, Source

_ALIGNMENT = 64  # the plugin pads its lengths to a multiple of this
_PREFILL_STEP = 1024  # it prefills a longer prompt in such steps, so they must divide the longest prompt


def blob_file(chip: str) -> str:
    return f"{chip}/openvino_model.blob"


def pipeline_properties(context: int) -> dict[str, str]:
    """Returns the properties that compile the pipeline for `context` tokens."""
    multiple = _ALIGNMENT if context <= _PREFILL_STEP else _PREFILL_STEP
    return {
        # What `LLMPipeline` sets. The KV cache holds both lengths together, and the graph itself stops at the context.
        "NPU_USE_NPUW": "YES",
        "NPUW_LLM": "YES",
        "NPUW_LLM_BATCH_DIM": "0",
        "NPUW_LLM_SEQ_LEN_DIM": "2",
        "NPUW_LLM_MAX_PROMPT_LEN": str(context + -context % multiple),
        "NPUW_LLM_MIN_RESPONSE_LEN": str(_ALIGNMENT),
        # What the plugin sets when it sees a chip. Without one, it would widen the weights to float16.
        "NPUW_DQ": "YES",
        "NPUW_DQ_FULL": "NO",
        "NPUW_DCOFF_TYPE": "",
        "NPUW_DCOFF_SCALE": "NO",
        "NPUW_WEIGHTS_BANK": "llmc",  # the default is random, so equal exports would differ
        "CACHE_MODE": "OPTIMIZE_SIZE",
    }


def blob_job(program: Program, context: int, graph: str, weights: str, chip: str, compiler: Compiler) -> Job:
    source = Source(graph, weights, blob_file(chip))
    properties = PROPERTIES | pipeline_properties(context)
    cost = costs.pipeline_cost(program.graph, min(context, _PREFILL_STEP), context)
    return Job(
        f"pipeline for {chip}",
        partial(compiler.compile, chip, [source], properties),
        makes=(source.blob,),
        needs=(graph, weights),
        isolated=True,
        memory=cost.memory,
        size=cost.size,
        work=cost.seconds,
    )
