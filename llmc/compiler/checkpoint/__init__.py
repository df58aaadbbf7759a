"""Opens checkpoints, in a folder or on the hub, without reading a weight."""

from llmc.compiler.checkpoint.opening import Checkpoint, open_checkpoint
from llmc.compiler.checkpoint.safetensors_file import read_safetensors_header
from llmc.compiler.checkpoint.stored_tensor import StoredTensor
from llmc.compiler.checkpoint.torch_file import read_torch_header

__all__ = ["Checkpoint", "StoredTensor", "open_checkpoint", "read_safetensors_header", "read_torch_header"]
