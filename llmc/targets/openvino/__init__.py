"""OpenVINO IR for Intel's CPU, GPU and NPU plugins."""

from llmc.targets.openvino.target import OpenVinoTarget

TARGET = OpenVinoTarget
