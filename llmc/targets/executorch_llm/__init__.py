"""One `.pte` file for ExecuTorch's stock LLM runner."""

from llmc.targets import lazy_target

__getattr__ = lazy_target(__name__, "ExecuTorchLlmTarget")
