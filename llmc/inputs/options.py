"""The one schema behind `llmc export`'s flags, recipe keys and `llmc.export`'s keywords."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator

from llmc.errors import InputError
from llmc.inputs import values
from llmc.inputs.precision import Precision
from llmc.inputs.recipe import load_recipe
from llmc.inputs.specs import GroupSize, Override, PassSpec, parse_overrides, parse_passes
from llmc.shapes import Shape

__all__ = ["METHODS", "ExportOptions", "Override", "PassSpec", "make_options"]

METHODS = ("rtn", "gptq", "nncf")


class ExportOptions(BaseModel):
    """Everything that a user can ask of an export. docs/options.md describes each field."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    output: Path | None = None
    force: bool = False
    targets: tuple[str, ...] = ("onnx",)
    precision: Precision = Precision.A16W4
    method: str | None = None
    weight_format: str = "int4"
    group_size: GroupSize | None = None
    calibration: str = "general"
    calibration_tokens: int | None = None
    calibration_window: int | None = None
    calibration_device: str = "cpu"
    preformatter: Path | None = None
    rotate: bool | None = None
    max_size: int | None = None
    max_kl: float | None = None
    chunks: int | Literal["auto"] = "auto"
    shapes: tuple[Shape, ...] = (Shape(256, 1024), Shape(1, 1024))
    context: int | None = None
    cache_precision: str | None = None
    socs: tuple[str, ...] = ()
    share_weights: bool = True
    delegate: str | None = None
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
    def _refuse_contradictions(self) -> Self:
        quantizes = self.precision.quantized or any(override.bits <= 8 for override in self.overrides.values())
        if self.method in ("gptq", "nncf") and not quantizes:
            raise ValueError(
                f"Method {self.method} quantizes weights, but precision {self.precision} keeps them as floats. "
                "Leave the method out, or choose a precision such as A16W4."
            )
        if self.method in ("gptq", "nncf") and self.calibration == "none":
            raise ValueError(
                f"Method {self.method} needs calibration data. Name some with --calibration, or use --method rtn."
            )
        if self.weight_format == "nf4" and (self.method != "nncf" or self.precision != Precision.A16W4):
            raise ValueError("NF4 weights come from NNCF, and take 16-bit activations. Add --method nncf -p A16W4.")
        if self.weight_format == "nf4" and self.socs and (self.group_size != "channel" or "npu3720" in self.socs):
            raise ValueError(
                "Intel's NPUs take NF4 only with --group-size channel, from npu4000 on. Use int4 or those."
            )
        if self.method == "nncf" and (others := [name for name in self.targets if not name.startswith("openvino")]):
            raise ValueError(
                f"Method nncf works for OpenVINO only, not for {', '.join(others)}. "
                "Export with -t openvino alone, or use --method gptq."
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
        if self.delegate is not None and "executorch" not in self.targets:
            raise ValueError("A delegate is for ExecuTorch. Add -t executorch, or remove the delegate.")
        return self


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
    "method": lambda value: values.choice(value, METHODS),
    "weight_format": lambda value: values.choice(value, ("int4", "nf4")),
    "group_size": values.group_size,
    "calibration": _calibration,
    "calibration_tokens": values.count,
    "calibration_window": values.count,
    "calibration_device": values.device,
    "preformatter": values.path,
    "rotate": values.boolean,
    "max_size": values.size,
    "max_kl": values.non_negative,
    "chunks": values.chunks,
    "shapes": values.shapes,
    "context": values.context,
    "cache_precision": values.cache_precision,
    "socs": values.words,
    "share_weights": values.boolean,
    "delegate": values.code_reference,
    "max_memory": values.size,
    "jobs": values.count,
    "job_timeout": values.time_limit,
    "ray": values.text,
    "verify": values.boolean,
    "dry_run": values.boolean,
    "dump_ir": values.path,
    "passes": parse_passes,
}


def make_options(recipe: str | Path | None = None, **overrides: Any) -> ExportOptions:
    """A recipe's settings, with `overrides` on top. None means "not given". Raises only InputError."""
    keys = tuple(ExportOptions.model_fields)
    for key in overrides:
        if key not in keys:
            raise InputError(f"Unknown option {key!r}. {values.suggestion(key, keys)}")
    settings: dict[str, Any] = {}
    places: dict[str, str] = {}
    if recipe is not None:
        for key, setting in load_recipe(recipe, keys).items():
            settings[key], places[key] = setting.value, f"{setting.place}: "
    for key, rival in (("context", "shapes"), ("shapes", "context")):
        if overrides.get(key) is not None:  # it overrides the recipe's choice, whichever way that was made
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
        cause = str(first.get("ctx", {}).get("error", first["msg"]))
        if not first["loc"]:
            raise InputError(cause) from None
        key = str(first["loc"][0])
        raise InputError(f"{places[key]}{key}: {cause}") from None
