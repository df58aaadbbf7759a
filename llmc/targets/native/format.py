"""The records of a model's file. native/src/format.h describes them, and each op's file there its operands."""

from enum import IntEnum
from struct import Struct

MAGIC, VERSION = b"llmc-cpu", 1
LANES, PANEL_ROWS, OPERANDS = 16, 32, 6

HEADER = Struct("<8s10I16sQ")
STATE = Struct("<6If4x")
PROGRAM = Struct("<120s2I")
OP = Struct("<8I2f")  # its operands and its matrix follow
OPERAND = Struct("<Q7I4x")
MATRIX = Struct("<Q8I")
OP_BYTES = OP.size + OPERANDS * OPERAND.size + MATRIX.size

ELEMENT_TYPES = ("float32", "float16", "int8")
STATE_KINDS = ("key", "value", "recurrent")

# An op's `variant` is the place of its IR op in one of these.
KERNEL_FUNCTIONS = ("exp", "sigmoid", "silu", "tanh", "erf", "gelu", "gelu_tanh", "relu")
UNARY = (*KERNEL_FUNCTIONS, "copy", "neg", "abs", "log", "sqrt", "rsqrt", "softplus", "to_int")
BINARY = ("add", "sub", "mul", "div", "pow", "maximum", "minimum")
REDUCTIONS = ("sum", "mean", "max")


class Space(IntEnum):
    NONE = 0
    STEP = 1
    FILE = 2
    LOGITS = 3


class Kind(IntEnum):
    LOOKUP = 0
    POSITION = 1
    LINEAR = 2
    UNARY = 3
    BINARY = 4
    REDUCE = 5
    NORM = 6
    SOFTMAX = 7
    TOP_K = 8
    GATHER = 9
    ROPE = 10
    STORE = 11
    ATTENTION = 12
    CONVOLUTION = 13
    RECURRENCE = 14


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
