"""A folder that OpenVINO GenAI's `LLMPipeline` loads as it is."""

from llmc.targets.openvino_genai.target import OpenVinoGenAiTarget

TARGET = OpenVinoGenAiTarget
