"""`.pte` programs for ExecuTorch's runtime."""

from llmc.targets.executorch.target import ExecuTorchTarget

TARGET = ExecuTorchTarget
