"""Turns the calibration options into token sequences."""

from __future__ import annotations

import logging
from pathlib import Path

import torch

from llmc.compiler.ir import Graph
from llmc.compiler.structure import active_elements, matrix_nodes
from llmc.errors import InputError
from llmc.inputs.calibration_text import check_calibration, load_calibration, sample_calibration
from llmc.inputs.options import ExportOptions
from llmc.runtime.text import Tokenizer

log = logging.getLogger("llmc")

DEFAULT_WINDOW = 512
_TOO_FEW_TOKENS = 1024
_TOKENS_PER_CHANNEL = 8
_FEWEST_BY_DEFAULT, _MOST_BY_DEFAULT = 12_288, 32_768
_REFINING_FACTOR = 4
_SHIPPED_SET = "general"


def check_calibration_options(options: ExportOptions) -> None:
    if options.calibration not in ("none", _SHIPPED_SET) or options.preformatter:
        check_calibration(options.calibration, options.preformatter)
    device = torch.device(options.calibration_device)
    present = torch.cuda.device_count() if device.type == "cuda" else 1
    if (device.index or 0) >= present:
        raise InputError(
            f"--calibration-device is {device}, and torch {torch.__version__} finds {present} CUDA devices. "
            "Install a CUDA build of torch, or use --calibration-device cpu."
        )


def default_tokens(graph: Graph, refine: bool) -> int:
    """Returns enough tokens to estimate the widest matrix's Hessian. An expert sees only its share of them."""
    channels = max(node.weight.shape[1] * node.weight.size // active_elements(node) for node in matrix_nodes(graph))
    tokens = min(max(_TOKENS_PER_CHANNEL * channels, _FEWEST_BY_DEFAULT), _MOST_BY_DEFAULT)
    return tokens * (_REFINING_FACTOR if refine else 1)


def calibration_sequences(options: ExportOptions, text_folder: Path, positions: int, graph: Graph) -> list[list[int]]:
    if not Tokenizer.exists(text_folder):
        raise InputError(
            "Calibration needs the model's tokenizer, and none came with it. "
            "Put the tokenizer's files beside config.json, or use -d none."
        )
    tokenizer = Tokenizer(text_folder)
    vocabulary, enough = graph.find("embedding")[0].weight.rows, default_tokens(graph, options.refine)
    tokens = options.calibration_tokens or enough
    window = min(options.calibration_window or DEFAULT_WINDOW, positions)
    sample = sample_calibration(
        options.calibration, tokenizer, preformatter=options.preformatter, tokens=tokens, window=window
    )
    sequences, count = sample.sequences, sum(map(len, sample.sequences))
    if not sample.is_whole_text and tokens < _TOO_FEW_TOKENS:
        log.warning("--calibration-tokens is only %d. For the best accuracy use about %d.", tokens, enough)
    elif sample.is_whole_text and count < _TOO_FEW_TOKENS:
        # So little text would overfit the weights and miss activation ranges, so pad it from the shipped set.
        missing = min(tokens, 2 * _TOO_FEW_TOKENS) - count
        extra = missing >= 2 and options.calibration != _SHIPPED_SET
        added = (
            load_calibration(_SHIPPED_SET, tokenizer, preformatter=None, tokens=missing, window=window) if extra else []
        )
        log.warning(
            "The calibration text has only %d tokens%s. For the best accuracy give about %d.",
            count,
            f", so {sum(map(len, added))} are added from the shipped set" if added else "",
            enough,
        )
        sequences += added
    if (largest := max(map(max, sequences))) >= vocabulary:
        raise InputError(
            f"The tokenizer gives token {largest}, and the model's embedding has {vocabulary} rows. "
            "Use the tokenizer that belongs to these weights."
        )
    return sequences
