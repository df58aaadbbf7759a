"""The option that the `onnx-genai` target adds. This module imports nothing heavy."""

from llmc.inputs.target_options import Option

ALL_LOGITS = Option(
    "all_logits",
    "Give the logits of every token, as scoring needs. Prompts then take more time and memory. [default: the last's]",
    bool,
    default=False,
)
OPTIONS = (ALL_LOGITS,)
