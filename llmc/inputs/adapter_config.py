"""Reads PEFT's `adapter_config.json`, and refuses every setting under which an adapter is more than plain LoRA."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from llmc.errors import InputError, UnsupportedError
from llmc.inputs.json_text import parse_json
from llmc.inputs.textfile import read_text
from llmc.inputs.values import shown

_LARGEST_FILE = 4_000_000
_MERGE_IN_PEFT = "Merge it with peft's merge_and_unload(), and export the saved model."

_VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "trainable_token_indices": "trainable tokens",
    "lora_bias": "a bias on LoRA's B",
    "target_parameters": "LoRA on bare parameters, such as experts",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA (aLoRA)",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
}
# These only steer training or initialization, or say what the tensors' names and shapes say too.
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config", "lora_dropout"),
    *("fan_in_fan_out", "layers_pattern", "megatron_config", "megatron_core", "qalora_group_size", "merge_weights"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# The others, such as PiSSA, OLoRA and LoftQ, rewrite the base model's matrices before training.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

Value = TypeVar("Value")
_Alpha = Annotated[float, Field(allow_inf_nan=False)]
_NullAsEmpty = BeforeValidator(lambda value: {} if value is None else value)


class LoraSettings(BaseModel):
    """The settings that decide what an adapter computes, under peft's names and with its defaults."""

    r: PositiveInt = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: Annotated[dict[re.Pattern[str], PositiveInt], _NullAsEmpty] = {}
    alpha_pattern: Annotated[dict[re.Pattern[str], _Alpha], _NullAsEmpty] = {}
    base_model_name_or_path: str | None = None
    target_modules: list[str] | re.Pattern[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] | None = None
    layers_to_transform: list[int] | int | None = None
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def may_adapt(self, module: str) -> bool:
        """Returns False if peft would leave the module alone, whatever factors the file has for it."""
        named = self.target_modules is None or _names(self.target_modules, module)
        everything = self.target_modules == re.compile("all-linear")
        return (named or everything) and not _names(self.exclude_modules or [], module)

    def must_adapt(self, module: str) -> bool:
        """Returns True if peft would certainly look for factors of this module."""
        named = _names(self.target_modules or [], module)
        return named and self.layers_to_transform in (None, []) and self.may_adapt(module)


def _names(modules: list[str] | re.Pattern[str], module: str) -> bool:
    if isinstance(modules, list):
        return any(f".{module}".endswith(f".{tail}") for tail in modules)
    return bool(modules.fullmatch(module))


def _for_module(patterns: Mapping[re.Pattern[str], Value], module: str, default: Value) -> Value:
    """Returns the value of the first pattern that matches the module's path or a dotted tail of it."""
    tails = [module.split(".", count)[-1] for count in range(module.count(".") + 1)]
    starts = [len(module) - len(tail) for tail in tails]
    matching = (value for key, value in patterns.items() if any(key.fullmatch(module, start) for start in starts))
    return next(matching, default)


def read_lora_settings(path: Path) -> LoraSettings:
    config = parse_json(read_text(path, _LARGEST_FILE), str(path))
    if not isinstance(config, dict) or "peft_type" not in config:
        raise InputError(f"{path} is not a PEFT config: it has no peft_type. Use the file that peft saved.")
    try:
        _refuse_variants(dict(config), path)
        return LoraSettings.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['loc'][0]} cannot be {shown(first['input'])}. {first['msg']}"
        raise InputError(f"{path}: {problem}. Use the value that the adapter was trained with.") from None


def _refuse_variants(config: dict[str, Any], path: Path) -> None:
    def refusal(what: str, remedy: str = _MERGE_IN_PEFT) -> UnsupportedError:
        return UnsupportedError(f"{path}: llmc applies plain LoRA only, and this adapter {what}. {remedy}")

    if (kind := config.pop("peft_type")) != "LORA":
        raise refusal(f"has the peft_type {shown(kind)}")
    if (bias := config.pop("bias", "none")) != "none":
        raise refusal(f"has trained biases (bias: {shown(bias)})")
    if (start := config.pop("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
        remedy = "Save it with peft's path_initial_model_for_weight_conversion, or merge it with merge_and_unload()."
        raise refusal(f"was trained on altered base weights (init_lora_weights: {shown(start)})", remedy)
    for key, value in config.items():
        if value and key in _VARIANTS:
            raise refusal(f"uses {_VARIANTS[key]} ({key}: {shown(value)})")
        if value and key not in _WITHOUT_EFFECT and key not in LoraSettings.model_fields:
            remedy = f"If that does not change what it computes, remove the key. {_MERGE_IN_PEFT[:-1]} otherwise."
            raise refusal(f"sets {shown(key)}, which llmc does not know", remedy)
