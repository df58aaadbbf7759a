"""Gives freed memory back to the system, so that one phase's leftovers do not add to the next one's peak."""

import ctypes
import sys


def release_memory() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
