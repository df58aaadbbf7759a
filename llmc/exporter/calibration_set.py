"""Turns the calibration options into token sequences."""

from __future__ import annotations

import logging
from pathlib import Path

import torch

from llmc.errors import InputError
from llmc.inputs.calibration_text import check_calibration, load_calibration, sample_calibration
from llmc.inputs.options import ExportOptions
from llmc.runtime.text import Tokenizer

log = logging.getLogger("llmc")

DEFAULT_TOKENS = 32_768
DEFAULT_WINDOW = 512
_TOO_FEW_TOKENS = 1024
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


def calibration_sequences(
    options: ExportOptions, text_folder: Path, positions: int, vocabulary: int
) -> list[list[int]]:
    if not Tokenizer.exists(text_folder):
        raise InputError(
            "Calibration needs the model's tokenizer, and none came with it. "
            "Put the tokenizer's files beside config.json, or use -d none."
        )
    tokenizer = Tokenizer(text_folder)
    tokens = options.calibration_tokens or DEFAULT_TOKENS
    window = min(options.calibration_window or DEFAULT_WINDOW, positions)
    sample = sample_calibration(
        options.calibration, tokenizer, preformatter=options.preformatter, tokens=tokens, window=window
    )
    sequences, count = sample.sequences, sum(map(len, sample.sequences))
    if not sample.is_whole_text and tokens < _TOO_FEW_TOKENS:
        log.warning("--calibration-tokens is only %d. For the best accuracy use about %d.", tokens, DEFAULT_TOKENS)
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
            DEFAULT_TOKENS,
        )
        sequences += added
    if (largest := max(map(max, sequences))) >= vocabulary:
        raise InputError(
            f"The tokenizer gives token {largest}, and the model's embedding has {vocabulary} rows. "
            "Use the tokenizer that belongs to these weights."
        )
    return sequences
