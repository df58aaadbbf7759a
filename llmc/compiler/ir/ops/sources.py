"""Values that are not computed: a graph's inputs, and constants."""

from __future__ import annotations

from torch import Tensor

from llmc.compiler.ir.node import GraphError, Node, Op, Rotation, define
from llmc.compiler.ir.signature import REQUIRED, Dims, DType, Signature, Step, expect

MAIN = "main"  # the name of the input and the output that every graph has


def _input_shape(given: Signature) -> Dims:
    name, shape = given.attrs["name"], given.attrs["shape"]
    expect(isinstance(name, str) and name.isidentifier(), f"its name must be an identifier, not {name!r}")
    expect(bool(shape) or name == MAIN, "only the token ids have the shape ()")
    return shape


def _input_dtype(given: Signature) -> DType:
    expect(given.attrs["dtype"] in ("float", "int"), f"its dtype must be float or int, not {given.attrs['dtype']!r}")
    return given.attrs["dtype"] if given.attrs["shape"] else "int"


def _unfed(_: Step, node: Node) -> Tensor:
    raise GraphError(f"the input {node.attrs['name']} was given no value")


def _constant_shape(given: Signature) -> Dims:
    return given.weights["weight"].shape


def _constant(step: Step, node: Node) -> Tensor:
    return step.read(node.weight)[None]


# The main input is the token ids when its shape is (), else the hidden state that enters a stage.
define("input", Op(0, _input_shape, _unfed, {"shape": REQUIRED, "name": MAIN, "dtype": "float"}, dtype=_input_dtype))
# The same for every token: [1, *shape]. Only binary ops read it.
define("constant", Op(0, _constant_shape, _constant, weights=("weight",), rotation=Rotation(writers=("weight",))))
