"""python -m tools.bench --text FILE [SECTION ...]"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import click

from tools.bench import (
    accuracy,
    adapters,
    defaults,
    devices,
    executorch_llm,
    exporting,
    headlines,
    intel,
    long_contexts,
    mixtures,
    native,
    plans,
    qualcomm,
    quantizers,
    refusals,
    running,
    tasks,
)
from tools.bench.workspace import MODELS, ROOT, Workspace

_BESIDE_PEERS = ("135M", "1.7B")

SECTIONS = {
    **{f"export-{size}": partial(exporting.export_speed, size=size) for size in _BESIDE_PEERS},
    **{f"run-{size}": partial(running.generation_speed, size=size) for size in _BESIDE_PEERS},
    **{f"peer-accuracy-{size}": partial(accuracy.peers, size=size) for size in _BESIDE_PEERS},
    **{f"accuracy-{size}": partial(accuracy.by_method, size=size) for size in MODELS},
    "tasks-360M": partial(tasks.by_method, size="360M"),
    "tasks-135M": partial(tasks.by_method, size="135M"),
    **{f"native-{size}": partial(native.beside_peers, size=size) for size in (*_BESIDE_PEERS, "granite")},
    "native-footprint": native.footprint,
    "draft-bundle": native.draft_bundle,
    "group-sizes": defaults.group_sizes,
    "shapes": defaults.shapes,
    "ladder": long_contexts.ladder,
    "state-sizes": long_contexts.state_sizes,
    "cache-precision": long_contexts.cache_precision,
    "run-memory": long_contexts.run_memory,
    "recall": long_contexts.recall,
    "granite": mixtures.granite,
    "granite-speed": mixtures.granite_speed,
    "hybrid-speed": mixtures.hybrid_speed,
    "large-mixture": mixtures.large_mixture,
    **{f"adapters-{target}": partial(adapters.speed, target=target) for target in adapters.TARGETS},
    "per-channel": quantizers.per_channel,
    "imports": quantizers.imports,
    "gpt-oss": quantizers.gpt_oss,
    "refusals": refusals.refusals,
    "openvino": accuracy.on_openvino,
    "sizes": accuracy.by_size,
    "calibration": accuracy.calibration_cost,
    "resuming": accuracy.resuming,
    "growth": exporting.growth,
    "plans": plans.every_target,
    "tables": plans.large_tables,
    "checking": exporting.checking,
    "large-calibration": exporting.large_calibration,
    "intel-npu": intel.intel_npu,
    "intel-genai": intel.genai_pipeline,
    "intel-npu-8B": intel.intel_npu_at_8b,
    "qualcomm": qualcomm.accuracy,
    "qualcomm-compiler": qualcomm.compiler_figures,
    "executorch": devices.executorch_accuracy,
    "executorch-export": devices.executorch_export,
    "executorch-llm": executorch_llm.beside_export_llm,
    "executorch-3B": devices.executorch_at_3b,
    "mediatek-3B": devices.mediatek_at_3b,
}
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--text", type=_FILE, required=True, help="WikiText-2's test split, in its word-level form.")
@click.option("--calibration-text", type=_FILE, help="Its validation split.")
@click.option(
    "--task-folder",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Holds arc_easy.jsonl and lambada_1000.jsonl.  [default: the folder of --text]",
)
@click.option("--task-limit", type=click.IntRange(2), help="Score only the first items of each task.")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--folder", type=click.Path(resolve_path=True, path_type=Path), default=ROOT / ".bench")
def main(sections: tuple[str, ...], **settings: Any) -> None:
    """Runs the named sections, or all. Each rewrites its table in docs/. Leave the machine idle meanwhile."""
    if not sections and settings["calibration_text"] is None:
        raise click.UsageError("The whole benchmark needs --calibration-text too.")
    for name in sections or SECTIONS:
        SECTIONS[name](Workspace(**settings))
    headlines.write()


main()
