"""The table of built-in targets. A new one needs a line here, and nothing else outside its own package.

Each package defines `TARGET`, its subclass of `llmc.Target`. One with options or quantization methods of its own also
defines `OPTIONS` and `METHODS`. The command line imports every package for those, so `TARGET` must load lazily.
"""

BUILT_IN_TARGETS = {
    "onnx": "llmc.targets.onnx",
    "openvino": "llmc.targets.openvino",
    "native": "llmc.targets.native",
    "qnn": "llmc.targets.qnn",
    "qnn-genai": "llmc.targets.qnn_genai",
    "executorch": "llmc.targets.executorch",
    "mediatek": "llmc.targets.mediatek",
    "executorch-llm": "llmc.targets.executorch_llm",
    "onnx-genai": "llmc.targets.onnx_genai",
    "openvino-genai": "llmc.targets.openvino_genai",
}
DEFAULT_TARGET = "onnx"
ENTRY_POINT_GROUP = "llmc.targets"
