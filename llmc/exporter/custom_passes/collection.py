"""All the passes that one export was given."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from llmc.compiler.input_files import InputFiles
from llmc.compiler.pipeline import Pass
from llmc.compiler.weights import Weight
from llmc.errors import Error
from llmc.exporter.custom_passes.built_in import PER_TARGET, SHARED
from llmc.exporter.custom_passes.description import described
from llmc.exporter.custom_passes.placing import arrange, check_places
from llmc.exporter.custom_passes.step import CustomStep
from llmc.targets.base import Target


class CustomPasses:
    """The user's passes. The constructor loads them, and rejects bad names, options and places."""

    def __init__(self, given: Sequence[Any], targets: Sequence[Target] = ()) -> None:
        self._steps = [CustomStep(item) for item in given]
        check_places(self._steps, (step.name for target in targets for step in target.passes()))
        self.inputs = InputFiles()  # the passes' own files, and those that their options name
        for step in self._steps:
            self.inputs.add(*step.source_files)
            self.inputs.include(step.inputs)
        self._warned_of: set[CustomStep] = set()
        # Describe the options before any pass runs, because a pass may modify its own attributes.
        self._described = [described(step.options) for step in self._steps]

    def into_shared(self, built_in: Sequence[Pass]) -> list[Pass]:
        """Returns the shared passes with the user's inserted. The default place is after `fuse`."""
        passes = arrange(built_in, SHARED, self._steps)
        for step in takewhile(lambda step: step.name != "quantize", passes):
            if isinstance(step, CustomStep):
                step.after_quantize = False
        return passes

    def into_target(self, built_in: Sequence[Pass]) -> list[Pass]:
        return arrange(built_in, PER_TARGET, self._steps)

    def forget_changes(self) -> None:
        """Resets the record of which passes changed the program, before a new run."""
        for step in self._steps:
            step.changed = None

    def warn_of_idle(self, planning: bool) -> None:
        """Warns once about each pass that has run and changed nothing."""
        for step in self._steps:
            if step.changed is False and step not in self._warned_of:
                self._warned_of.add(step)
                logging.getLogger("llmc").warning(
                    "Pass %s changed nothing%s. Check its options and its place (%s); --dump-ir shows what it gets.",
                    step.name,
                    " in the plan" if planning else "",
                    step.place,
                )

    def describe(self) -> list[dict[str, Any]]:
        """Returns the passes as the manifest records them."""
        return [
            {"pass": step.name, "options": options, step.side: step.anchor, "changes_model": step.means_to_change}
            for step, options in zip(self._steps, self._described, strict=True)
        ]

    @property
    def calibrated_by(self) -> list[str]:
        """Returns the names of the passes that have asked for calibration data so far."""
        return [step.name for step in self._steps if step.calibrates]

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        """Names the pass and node behind a lazy weight that fails, since it is read long after the pass has run."""
        try:
            yield
        except Exception as error:
            cause = error.__cause__ if type(error) is Error and error.__cause__ else error
            if isinstance(cause, Error | OSError | MemoryError):
                raise
            owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(cause.__traceback__)]
            for weight in reversed([owner for owner in owners if isinstance(owner, Weight)]):
                for step in self._steps:
                    if weight in step.made:
                        raise Error(
                            f"Pass {step.name} gave {step.made[weight]} a weight that cannot be read: "
                            f"{type(cause).__name__}: {cause}. --debug shows the traceback."
                        ) from cause
            raise
