"""One file for llmc's own C runtime, whose source is in native/."""

from llmc.targets import lazy_target

__getattr__ = lazy_target(__name__, "NativeTarget")
