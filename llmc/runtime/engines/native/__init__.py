"""Runs a `native` target on llmc's own C library."""

from llmc.runtime.engines.native.engine import NativeEngine

ENGINE = NativeEngine
