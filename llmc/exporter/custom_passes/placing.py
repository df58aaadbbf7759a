"""Where each of the user's passes runs among the built-in ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from llmc.compiler.pipeline import Pass
from llmc.errors import InputError
from llmc.exporter.custom_passes.built_in import BUILT_IN
from llmc.exporter.custom_passes.step import CustomStep
from llmc.inputs.values import suggestion


def check_places(steps: Sequence[CustomStep], of_targets: Iterable[str]) -> None:
    """Raises if a pass's name or place is invalid. `of_targets` names the chosen targets' own passes."""
    built_in = dict.fromkeys([*BUILT_IN, *of_targets])
    names = [step.name for step in steps]
    for step in steps:
        if step.name in built_in:
            raise InputError(f"Your pass {step.name} has the name of a built-in one. Rename its class.")
        if step.anchor not in built_in and step.anchor not in names:
            remedy = suggestion(step.anchor, [*built_in, *(name for name in names if name != step.name)])
            raise InputError(f"Pass {step.name} is to run {step.place}, and there is no such pass. {remedy}")
        if names.count(step.anchor) > 1:
            raise InputError(
                f"Pass {step.name} is to run {step.place}, and several passes have that name. "
                "Give them all one place instead: they then run in the order listed."
            )
    placed = [step for name in built_in for step in _around(name, None, steps)]
    if circle := [step.name for step in steps if step not in placed]:
        raise InputError(
            f"The places of {', '.join(circle)} go round in a circle. Put one before or after a built-in pass."
        )


def arrange(built_in: Sequence[Pass], usual: Sequence[str], steps: Sequence[CustomStep]) -> list[Pass]:
    """Returns the built-in passes with the user's inserted. A skipped pass of `usual` can still be an anchor."""
    places: list[tuple[str, Pass | None]] = [(step.name, step) for step in built_in]
    following = len(places)
    for name in reversed(usual):
        names = [known for known, _ in places]
        if name in names:
            following = names.index(name)
        else:
            places.insert(following, (name, None))
    return [step for name, present in places for step in _around(name, present, steps)]


def _around(name: str, own: Pass | None, steps: Sequence[CustomStep]) -> Iterator[Pass]:
    def attached(side: str) -> Iterator[Pass]:
        for step in steps:
            if (step.side, step.anchor) == (side, name):
                yield from _around(step.name, step, steps)

    yield from attached("before")
    if own is not None:
        yield own
    yield from attached("after")
