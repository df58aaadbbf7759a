from llmc.compiler.ir import Stage
from llmc.shapes import Shape


def memory(stage: Stage, shape: Shape) -> int:
    return 600 * 2**20 + 6 * stage.weight_bytes


def size(stage: Stage, shape: Shape) -> int:
    return 2 * stage.weight_bytes


def seconds(stage: Stage, shape: Shape) -> float:
    return 5
