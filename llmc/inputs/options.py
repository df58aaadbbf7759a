"""The one schema behind `llmc export`'s flags, recipe keys and `llmc.export`'s keywords.

Options common to all targets are fields of `ExportOptions`. Those that a target declares are its extra attributes.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator

from llmc.errors import InputError
from llmc.inputs import values
from llmc.inputs.precision import Precision
from llmc.inputs.recipe import load_recipe
from llmc.inputs.specs import (
    GroupSize,
    Override,
    PassSpec,
    parse_adapters,
    parse_merged_adapter,
    parse_overrides,
    parse_passes,
)
from llmc.inputs.target_option_checks import BadValueError, refuse_unknown, resolve_declared
from llmc.inputs.target_options import Catalog, Method
from llmc.shapes import Shape
from llmc.target_names import DEFAULT_TARGET

__all__ = ["METHODS", "ExportOptions", "Override", "PassSpec", "make_options", "option_keys"]

METHODS = ("rtn", "gptq")
"""The quantization methods that work for every target."""


class ExportOptions(BaseModel):
    """The options of one export. docs/options.md describes each field."""

    model_config = ConfigDict(frozen=True, extra="allow")

    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    output: Path | None = None
    force: bool = False
    targets: tuple[str, ...] = (DEFAULT_TARGET,)
    precision: Precision = Precision.A16W4
    method: str | None = None
    group_size: GroupSize | None = None
    calibration: str = "general"
    calibration_tokens: int | None = None
    calibration_window: int | None = None
    calibration_device: str = "cpu"
    preformatter: Path | None = None
    rotate: bool | None = None
    refine: bool = False
    requantize: bool = False
    adapters: dict[str, Path] = {}
    merge_adapter: Path | None = None
    max_size: int | None = None
    max_kl: float | None = None
    chunks: int | Literal["auto"] = "auto"
    shapes: tuple[Shape, ...] = (Shape(256, 1024), Shape(1, 1024))
    context: int | None = None
    cache_precision: str | None = None
    socs: tuple[str, ...] = ()
    max_memory: int | None = None
    jobs: int | None = None
    job_timeout: float = 1800.0
    ray: str | None = None
    verify: bool = True
    dry_run: bool = False
    dump_ir: Path | None = None
    overrides: dict[str, Override] = {}
    passes: tuple[Any, ...] = ()

    @property
    def resolved_method(self) -> str:
        if self.method is not None:
            return self.method
        return "gptq" if self.precision.weight_bits == 4 and self.calibration != "none" else "rtn"

    @property
    def target_method(self) -> Method | None:
        """The quantization method if a target declares it, or None for rtn and gptq."""
        return None if self.resolved_method in METHODS else Catalog(self.targets).methods[self.resolved_method]

    @property
    def calibrates_weights(self) -> bool:
        method = self.target_method
        return method.calibrated if method else self.resolved_method == "gptq"

    @field_validator("*", mode="before")
    @classmethod
    def _parse(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return None
        try:
            if info.field_name == "overrides":
                return parse_overrides(value, info.data.get("precision", Precision.A16W4).weight_bits)
            return _PARSERS[str(info.field_name)](value)
        except InputError as error:
            raise ValueError(str(error)) from None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        try:
            resolve_declared(self, METHODS)
        except InputError as error:
            raise ValueError(str(error)) from error
        self._refuse_contradictions()
        return self

    def _refuse_contradictions(self) -> None:
        quantizes = self.precision.quantized or any(override.bits <= 8 for override in self.overrides.values())
        if self.method not in (None, "rtn") and not quantizes:
            raise ValueError(
                f"Method {self.method} quantizes weights, but precision {self.precision} keeps them as floats. "
                "Leave the method out, or choose a precision such as A16W4."
            )
        if self.calibration == "none" and self.calibrates_weights:
            raise ValueError(
                f"Method {self.method} needs calibration data. Name some with --calibration, or use --method rtn."
            )
        if self.refine and self.resolved_method != "gptq":
            raise ValueError(
                f"--refine improves on method gptq, and this export's method is {self.resolved_method}. "
                "Use a 4-bit precision with calibration text and --method gptq, or remove --refine."
            )
        if self.calibration == "none":
            for name in ("preformatter", "calibration_tokens", "calibration_window"):
                if getattr(self, name) is not None:
                    raise ValueError(f"{name} is set, but calibration is none. Remove one of the two.")
        if self.calibration_tokens and (self.calibration_window or 0) > self.calibration_tokens:
            raise ValueError(
                f"calibration_window ({self.calibration_window}) is more than calibration_tokens "
                f"({self.calibration_tokens}), the total. Raise the total or shorten the window."
            )
        if self.context is not None and "shapes" in self.model_fields_set:
            raise ValueError("--context chooses the shapes, and --shapes names them. Remove one of the two.")
        if self.max_kl is not None and not self.verify:
            raise ValueError("--max-kl is checked by the verification that --no-verify skips. Remove one of the two.")


def _calibration(value: object) -> str:
    return "none" if value is False or values.word(value) == "none" else values.location(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "model": values.location,
    "revision": values.text,
    "trust_remote_code": values.boolean,
    "output": values.path,
    "force": values.boolean,
    "targets": values.targets,
    "precision": lambda value: Precision.parse(values.text(value)),
    "method": values.word,
    "group_size": values.group_size,
    "calibration": _calibration,
    "calibration_tokens": values.count,
    "calibration_window": values.count,
    "calibration_device": values.device,
    "preformatter": values.path,
    "rotate": values.boolean,
    "refine": values.boolean,
    "requantize": values.boolean,
    "adapters": parse_adapters,
    "merge_adapter": parse_merged_adapter,
    "max_size": values.size,
    "max_kl": values.non_negative,
    "chunks": values.chunks,
    "shapes": values.shapes,
    "context": values.context,
    "cache_precision": values.cache_precision,
    "socs": values.words,
    "max_memory": values.size,
    "jobs": values.count,
    "job_timeout": values.time_limit,
    "ray": values.text,
    "verify": values.boolean,
    "dry_run": values.boolean,
    "dump_ir": values.path,
    "passes": parse_passes,
}


def option_keys() -> list[str]:
    """Return the recipe keys of llmc and of its built-in targets."""
    return [*ExportOptions.model_fields, *Catalog().options]


def make_options(recipe: str | Path | None = None, **overrides: Any) -> ExportOptions:
    """Return a recipe's settings, with `overrides` on top. None means "not given". Raises only InputError."""
    if overrides.keys() - set(option_keys()):
        refuse_unknown(overrides, [*option_keys(), *Catalog(installed=True).options])
    settings: dict[str, Any] = {}
    places: dict[str, str] = {}
    if recipe is not None:
        for key, setting in load_recipe(recipe, ExportOptions.model_fields).items():
            settings[key], places[key] = setting.value, f"{setting.place}: "
    for key, rival in (("context", "shapes"), ("shapes", "context")):
        if overrides.get(key) is not None:  # either one overrides both keys of the recipe
            settings.pop(rival, None)
    for key, value in overrides.items():
        if value is not None:
            settings[key], places[key] = value, ""
    if "model" not in settings:
        remedy = "Name a hub id or a folder" + (f", or add 'model:' to {recipe}." if recipe else ", or a recipe.")
        raise InputError(f"No model is given. {remedy}")
    try:
        return ExportOptions(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error", first["msg"])
        place = cause.key if isinstance(cause, BadValueError) else next(map(str, first["loc"]), None)
        raise InputError(f"{places[place]}{place}: {cause}" if place else str(cause)) from None
