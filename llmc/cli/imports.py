"""Speeds up the command's start by trimming imports. The Python API does not, since it shares its process."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# transformers imports each of these if it is installed. Tracing uses none, and together they cost seconds.
_UNUSED_BY_TRACING = (
    "accelerate",
    "kernels",
    "peft",
    "PIL",
    "scipy",
    "sklearn",
    "torchao",
    "torchaudio",
    "torchvision",
)


@contextmanager
def lean_imports(checkpoint_code: bool = False) -> Iterator[None]:
    """Imports transformers with the unused packages hidden, unless a checkpoint's own code might need them."""
    if "transformers" in sys.modules:
        yield
        return
    hidden = [] if checkpoint_code else [name for name in _UNUSED_BY_TRACING if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()  # imports make millions of objects and no garbage
    try:
        import transformers.modeling_layers
        import transformers.modeling_utils  # noqa: F401
        from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: F401

        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()
