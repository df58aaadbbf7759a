"""The names of the built-in passes, in running order."""

SHARED = ("fuse", "rotate", "quantize")
PER_TARGET = ("legalize", "merge_linears", "chunk", "split_head", "assign_cache", "specialize")
BUILT_IN = (*SHARED, *PER_TARGET)
