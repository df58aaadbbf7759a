"""Runs Qualcomm's compiler on one stage, for one chip. This is a worker's whole job, so it imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from llmc.runtime.engines.qnn_support import FINALIZATION_MODE, open_on_npu


def compile_binary(graphs: Mapping[str, str], binary: str, chip: str, folder: Path, finalization: str = "3") -> None:
    """Compiles the portable graphs that `graphs` has as keys into one `binary`, which holds their weights once.

    Each value names the small ONNX model to write for that graph, which points into the binary.
    """
    # The second option records each binary's spill-fill size, which lets the binaries in one model share that buffer.
    tuning = {FINALIZATION_MODE: finalization, "enable_htp_spill_fill_buffer": "1"}
    with TemporaryDirectory(dir=folder) as name:
        scratch, sessions = Path(name), []
        for number, (source, stub) in enumerate(graphs.items(), 1):
            entries = {"context_enable": "1", "context_embed_mode": "0", "context_file_path": str(scratch / stub)}
            if len(graphs) > 1:
                entries |= {"share_ep_contexts": "1", "stop_share_ep_contexts": str(int(number == len(graphs)))}
            sessions.append(open_on_npu(folder / source, chip, 1, entries, tuning))
        sessions.clear()
        (written,) = scratch.glob("*.bin")
        written.replace(folder / binary)
        for stub in graphs.values():
            onnx.save(_pointing_to(onnx.load(scratch / stub), binary), folder / stub)


def _pointing_to(model: onnx.ModelProto, binary: str) -> onnx.ModelProto:
    (node,) = model.graph.node  # any other would run on the CPU
    next(attribute for attribute in node.attribute if attribute.name == "ep_cache_context").s = binary.encode()
    return model
