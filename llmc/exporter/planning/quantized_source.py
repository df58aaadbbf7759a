"""What a checkpoint that is already quantized means for an export's options, and what the plan says about it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from llmc.compiler.checkpoint import Checkpoint
from llmc.compiler.checkpoint.quantized import PackedTensor, is_activation_scale
from llmc.compiler.ir import Graph
from llmc.errors import InputError
from llmc.inputs.options import ExportOptions
from llmc.passes.keep_integers import REQUANTIZE, has_integers
from llmc.passes.quantize.formats import layer_matrices

log = logging.getLogger("llmc")


def keeps_integers(options: ExportOptions, checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.scheme and checkpoint.scheme.has_integers and not options.requantize)


def check_options(options: ExportOptions, checkpoint: Checkpoint) -> None:
    scheme = checkpoint.scheme
    if options.requantize and not (scheme and scheme.has_integers):
        why = f"{scheme.name} weights are always quantized again" if scheme else "this checkpoint is not quantized"
        log.warning("--requantize changes nothing: %s.", why)
    if scheme and checkpoint.tensors and not any(isinstance(x, PackedTensor) for x in checkpoint.tensors.values()):
        raise InputError(
            f"The config of {checkpoint.name} declares {scheme.name} weights, and its files hold none of that form. "
            "Use the config that these weights were saved with."
        )
    changing = "--rotate" if options.rotate else options.target_method and f"--method {options.method}"
    changing = "--merge-adapter" if options.merge_adapter else changing
    if changing and keeps_integers(options, checkpoint):
        raise InputError(f"{changing} would change the integers of {checkpoint.name}. {REQUANTIZE}")


def settled_options(options: ExportOptions, checkpoint: Checkpoint, graph: Graph) -> ExportOptions:
    """Returns options that neither rotate the checkpoint's integers nor calibrate when no matrix is left for it."""
    if not keeps_integers(options, checkpoint):
        return options
    if checkpoint.tensors:
        has_floats = not all(map(has_integers, layer_matrices(graph)))
    else:  # they are not downloaded yet
        has_floats = bool(checkpoint.meta_params and checkpoint.meta_params.lora_args)
    if options.refine and not has_floats:
        raise InputError(f"--refine has nothing to work on: {checkpoint.name} is already quantized. {REQUANTIZE}")
    return options.model_copy(update={"rotate": False, "method": options.method or (None if has_floats else "rtn")})


def describe(options: ExportOptions, checkpoint: Checkpoint, findings: Mapping[str, Any]) -> str:
    if (scheme := checkpoint.scheme) is None:
        return ""
    sentences = [f"The checkpoint is quantized as {scheme.name}."]
    if kept := findings.get("kept_integers"):
        scales = ", with their scales rounded to the targets' 16-bit floats" if kept["rounded_scales"] else ""
        sentences.append(f"{kept['matrices']} matrices keep their integers{scales}, and -p applies to the others.")
    elif keeps_integers(options, checkpoint) and not checkpoint.tensors:
        sentences.append("Its integers will be kept, but its tensors are not listed yet, so these sizes follow -p.")
    else:
        sentences.append("It is decoded exactly, and then treated like any float model.")
    if scheme.rounds_activations or any(map(is_activation_scale, checkpoint.tensors)):
        sentences.append("Activations follow -p, not the checkpoint's own rounding of them.")
    return " ".join(sentences)
