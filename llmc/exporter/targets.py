"""Checks the chosen targets against the options and the model, before any weight is read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Node, Program
from llmc.errors import InputError, UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.passes.legalize import legalize
from llmc.shapes import shapes_for_context
from llmc.target_names import BUILT_IN_TARGETS
from llmc.targets import find_target
from llmc.targets.base import Target

_MODULES_NAMED = 3
_FEATURE_NAMES = {"alibi": "ALiBi", "channel_decay": "a decay for each channel"}
_LAYER_KINDS = {
    **dict.fromkeys(("expert_linear", "expert_sum"), "a mixture of experts"),
    "causal_conv": "short convolutions",
    "linear_attention": "linear attention or state-space layers",
}


def with_context_shapes(options: ExportOptions) -> ExportOptions:
    """Returns the options with `context` expanded into shapes for the chosen targets."""
    if options.context is None:
        return options
    classes = [find_target(name) for name in options.targets]
    ladder = any(kind.attends_whole_cache for kind in classes) and not any(kind.one_cache_size for kind in classes)
    return options.model_copy(update={"shapes": shapes_for_context(options.context, ladder)})


def open_targets(options: ExportOptions) -> list[Target]:
    classes = [find_target(name) for name in options.targets]
    for kind in classes:
        if options.precision not in kind.precisions:
            raise UnsupportedError(
                f"Target {kind.name} has no precision {options.precision}. Choose from {', '.join(kind.precisions)}."
            )
        if options.cache_precision not in (None, *kind.cache_precisions):
            remedy = f"Use {' or '.join(kind.cache_precisions)}, or leave" if kind.cache_precisions else "Leave"
            raise UnsupportedError(
                f"Target {kind.name} cannot hold its KV cache in {options.cache_precision}. "
                f"{remedy} out --cache-precision."
            )
    chips = [soc for kind in classes for soc in kind.socs]
    for soc in options.socs:
        if soc not in chips:
            raise InputError(f"No chosen target compiles for the chip {soc!r}. {_chip_remedy(soc, chips)}")
    return [kind(options) for kind in classes]


def _chip_remedy(soc: str, chosen_chips: Sequence[str]) -> str:
    chips = {f"-t {name}": find_target(name).socs for name in BUILT_IN_TARGETS}
    if owners := [flag for flag, socs in chips.items() if soc in socs]:
        return f"That --soc goes with {' or '.join(owners)}."
    if chosen_chips:
        return f"Choose from {', '.join(chosen_chips)}."
    return f"--soc goes with {' or '.join(flag for flag, socs in chips.items() if socs)}."


def check_layer_kinds(program: Program, targets: Sequence[Target]) -> None:
    """Refuses the kinds of layer that a target lacks, before its passes meet them."""
    problems: dict[str, list[str]] = defaultdict(list)
    for target in targets if any(node.op in _LAYER_KINDS for node in program.find()) else ():
        capabilities = target.capabilities()
        for node in legalize(program, capabilities).find():
            if node.op in _LAYER_KINDS and node.op not in capabilities.ops:
                problems[f"{target.name}: it cannot run {_LAYER_KINDS[node.op]}"].append(node.where)
    _refuse(problems)


def check_support(programs: Sequence[tuple[Target, Program]]) -> None:
    """Raises one error that lists everything in the final programs that their targets do not support."""
    problems: dict[str, list[str]] = defaultdict(list)
    for target, program in programs:
        capabilities = target.capabilities()
        for node in program.find():
            if reason := _lack(node, capabilities) or target.objection(node):
                problems[f"{target.name}: {reason}"].append(node.where)
    _refuse(problems)


def _refuse(problems: Mapping[str, list[str]]) -> None:
    if problems:
        lines = [f"  {problem} ({_some(list(dict.fromkeys(modules)))})" for problem, modules in problems.items()]
        raise UnsupportedError(
            "\n".join(["A chosen target cannot take this model:", *lines, "Choose another target or precision."])
        )


def check_further_inputs(program: Program, verify: bool) -> None:
    """Raises if a stage has an extra input that a session, or the closing check, cannot supply."""
    given: set[str] = set()
    for stage in program.stages:
        for name in stage.graph.further_inputs:
            if name not in given:
                raise UnsupportedError(
                    f"Stage {stage.name} reads the input {name}, and a session feeds only token ids. "
                    f"The pass that adds it must also give an earlier stage an output named {name}."
                )
            if verify:
                raise UnsupportedError(
                    f"Stage {stage.name} reads the value {name}, and verification passes only the hidden state "
                    "between stages. Export with --no-verify."
                )
        given |= stage.graph.further_outputs.keys()


def _lack(node: Node, capabilities: Capabilities) -> str | None:
    if node.op not in capabilities.ops:
        return f"it has no op {node.op}"
    if missing := sorted(node.traits.features(node) - capabilities.features):
        if "position_switch" in missing:
            switch = node.attrs["switch"]
            return f"it cannot switch tables after {switch} tokens (LongRoPE), so use a cache of at most {switch}c"
        names = (_FEATURE_NAMES.get(name, name.replace("_", " ")) for name in missing)
        return f"its {node.op} does not support {' or '.join(names)}"
    return None


def _some(modules: list[str]) -> str:
    more = len(modules) - _MODULES_NAMED
    return ", ".join(modules[:_MODULES_NAMED]) + (f" and {more} more" if more > 0 else "")
