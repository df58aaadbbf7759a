"""Compiles the OpenVINO targets' graphs for Intel's NPUs. It imports nothing, so a worker loads no torch."""
