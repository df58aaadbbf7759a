"""`.pte` programs for ExecuTorch's runtime."""

from llmc.targets import lazy_target
from llmc.targets.executorch.options import OPTIONS

__all__ = ["OPTIONS"]
__getattr__ = lazy_target(__name__, "ExecuTorchTarget")
