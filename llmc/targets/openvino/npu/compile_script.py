"""Runs in the interpreter that has Intel's NPU compiler, where llmc is not installed.

    python - CHIP PROPERTIES_JSON [GRAPH.xml CONSTANTS.bin OUTPUT.blob ...]

Without files it compiles a one-op model, to show that the compiler is there. Its last line gives the versions.
"""

import json
import sys
from pathlib import Path
from typing import Any


def main(chip: str, properties: str, *files: str) -> None:
    modules: dict[str, Any] = sys.modules
    modules["openvino_telemetry"] = None  # OpenVINO then uses a stub, and sends nothing
    import openvino

    core = openvino.Core()
    core.set_property("NPU", {"NPU_COMPILER_TYPE": "PLUGIN"})
    settings = {"NPU_PLATFORM": chip, **json.loads(properties)}
    if not files:
        x = openvino.opset13.parameter([1, 16], openvino.Type.f32)
        core.compile_model(openvino.Model([openvino.opset13.relu(x)], [x]), "NPU", settings)
    for start in range(0, len(files), 3):
        graph, constants, blob = files[start : start + 3]
        content = core.compile_model(core.read_model(graph, constants), "NPU", settings).export_model()
        Path(blob).write_bytes(content.getbuffer())
    major, minor = divmod(core.get_property("NPU", "NPU_COMPILER_VERSION"), 2**16)
    print(f"\nllmc-npu: {major}.{minor} (OpenVINO {openvino.__version__.partition('-')[0]})", flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except RuntimeError as error:
        # A traceback, and OpenVINO's list of its own source files, would push the compiler's reason out of sight.
        sys.exit("\n".join(line for line in str(error).splitlines() if not line.startswith("Exception from")))
