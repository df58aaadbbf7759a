"""Everything that lowering takes from ExecuTorch. Importing it takes seconds, so only a job does."""

import logging
import warnings
from functools import cache
from typing import Any

# On import, torchao and ExecuTorch warn about GPU kernels and deprecations that have no bearing on an export.
logging.disable(logging.WARNING)
try:
    with warnings.catch_warnings(action="ignore"):
        # The runtime's library must be loaded before the kernels' library.
        import executorch.extension.pybindings.portable_lib
        import executorch.kernels.quantized  # noqa: F401

        # isort: split
        from executorch import exir
        from executorch.backends.xnnpack import xnnpack_preprocess
        from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNConvert, XNode
        from executorch.backends.xnnpack.utils.quant_utils import tag_as_implicit_q_dq
        from executorch.exir import passes
        from executorch.exir._serialize import _dataclass
        from executorch.exir._serialize._flatbuffer_program import _flatbuffer_to_program as read_program
        from executorch.exir._serialize._named_data_store import NamedDataStore
        from executorch.exir.backend.partitioner import Partitioner
        from executorch.exir.delegate import executorch_call_delegate
        from executorch.exir.dialects._ops import ops
        from executorch.exir.lowered_backend_module import LoweredBackendModule
        from executorch.exir.passes.replace_view_copy_with_view_pass import ReplaceViewCopyWithViewPass
        from executorch.exir.tensor import TensorSpec
        from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
finally:
    logging.disable(logging.NOTSET)

# The serializer works out a class's type hints anew for each field of each object, which takes most of its time.
_dataclass.get_type_hints = cache(_dataclass.get_type_hints)


def edge_config() -> Any:
    return exir.EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)


EDGE_VERIFIER = EXIREdgeDialectVerifier(edge_config(), class_only=True)

__all__ = [
    "EDGE_VERIFIER",
    "LoweredBackendModule",
    "NamedDataStore",
    "Partitioner",
    "ReplaceViewCopyWithViewPass",
    "TensorSpec",
    "XNNConvert",
    "XNode",
    "executorch_call_delegate",
    "exir",
    "ops",
    "passes",
    "read_program",
    "tag_as_implicit_q_dq",
    "xnnpack_preprocess",
]
