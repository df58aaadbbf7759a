"""Refuses the shapes and the models that onnxruntime-genai's pipeline cannot run correctly."""

from __future__ import annotations

from llmc.compiler.ir import Program
from llmc.errors import InputError, UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.shapes import DEFAULT_STEP, Shape, largest_cache


def prompt_shape(options: ExportOptions) -> Shape:
    """Returns the shape that takes the prompt, or raises if the stock runtime cannot use these shapes.

    It pads a prompt to whole steps without checking that the padding fits, so the context must be whole steps too.
    """
    shapes = options.shapes
    step, cache = max(shape.tokens for shape in shapes), largest_cache(shapes)
    if step == 1 or set(shapes) != {Shape(step, cache), Shape(1, cache)}:
        need = "one shape for the prompt and one of 1 token, with the same cache size"
    elif cache % step or cache < 2 * step:
        need = "a cache that is a multiple of the prompt's step, and at least twice as long"
    else:
        return Shape(step, cache)
    step = max(2, min(step if step > 1 else DEFAULT_STEP, cache // 2))
    cache = max(2, -(-cache // step)) * step
    raise InputError(
        f"Target qnn-genai cannot take the shapes {', '.join(map(str, shapes))}: onnxruntime-genai needs {need}. "
        f"Use --shapes {Shape(step, cache)},{Shape(1, cache)}{' in place of --context' if options.context else ''}."
    )


def check_stages(program: Program) -> None:
    """Raises unless each layer's keys and values have one shape, and the head reads only the hidden state."""
    layers = program.find("attention")
    if not layers:
        raise UnsupportedError("onnxruntime-genai needs attention layers, and this model has none. Use -t qnn.")
    for node in layers:
        if (keys := node.inputs[1].shape[1]) != (values := node.inputs[2].shape[1]):
            raise UnsupportedError(
                f"onnxruntime-genai allocates a layer's keys and values in one shape, and {node.where} has keys of "
                f"size {keys} and values of size {values}. Use -t qnn."
            )
    if further := [name for head in program.with_role("head") for name in head.graph.further_inputs]:
        raise UnsupportedError(
            f"Target qnn-genai gives the head only the hidden state, and this one also reads {further[0]}. Use -t qnn."
        )
