"""Passes, and the loop that runs them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.checkpoint import read_safetensors_header
from llmc.compiler.ir import GraphError, Node, Program, verify_program
from llmc.compiler.ir_dump import IrDump
from llmc.compiler.progress import Progress
from llmc.compiler.weights import StoredWeight, Weight
from llmc.compiler.work_cache import WorkCache
from llmc.errors import Error, InputError

if TYPE_CHECKING:
    from llmc.compiler.calibration import Calibration


@dataclass
class Context:
    """What a pass may use besides the program."""

    capabilities: Capabilities = field(default_factory=Capabilities)
    cache: WorkCache = field(default_factory=WorkCache)
    progress: Progress = field(default_factory=Progress)
    # While planning, a pass must give the final structure and sizes, and should read no weight.
    planning: bool = False
    load_calibration: Callable[[], Calibration] | None = None
    findings: dict[str, Any] = field(default_factory=dict)  # JSON-able, for the report

    @property
    def calibration(self) -> Calibration:
        if self.load_calibration is None:
            raise InputError("Calibration data is needed, and this export has none. Name some with --calibration.")
        return self.load_calibration()

    def open_safetensors(self, path: str | Path) -> dict[str, Weight]:
        """Returns a file's tensors as lazy weights, by name. Only its header is read."""
        self.cache.inputs.add(Path(path))
        tensors = read_safetensors_header(path)
        file_digest = functools.cache(self.cache.input_digest)
        return {name: StoredWeight(name, tensor.shape, tensor, file_digest) for name, tensor in tensors.items()}


def pass_name(kind: type) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower()


class Pass:
    """A step from program to program. Subclass it as a frozen dataclass whose fields are its recipe options.

    Implement either `rewrite`, for one node at a time, or `run`.
    """

    # True for a pass that changes the model's outputs on purpose. Verification then uses its result as the reference.
    changes_model: ClassVar[bool] = False
    # The pass that a user's pass runs next to, unless a recipe places it. With neither, it runs after `fuse`.
    before: ClassVar[str | None] = None
    after: ClassVar[str | None] = None

    @property
    def name(self) -> str:
        """The name by which a recipe's `before` and `after` refer to this pass."""
        return pass_name(type(self))

    def rewrite(self, node: Node) -> Node | None:
        """Returns the node's replacement, or None to keep it."""
        raise NotImplementedError(f"{type(self).__name__} defines neither `run` nor `rewrite`")

    def run(self, program: Program, context: Context) -> Program:
        return program.rewrite(self._rewrite_naming_the_node)

    def _rewrite_naming_the_node(self, node: Node) -> Node | None:
        try:
            return self.rewrite(node)
        except Exception as error:
            error.add_note(f"at {node}")
            raise


def run_passes(program: Program, passes: Sequence[Pass], context: Context, dump: IrDump | None = None) -> Program:
    """Runs the passes in order, and verifies the program after each. An unexpected error names the pass."""
    for step in passes:
        try:
            program = step.run(program, context)
            verify_program(program)
        except GraphError as error:
            raise GraphError(f"Pass {step.name} broke the graph{place_of(error)}: {error}") from error
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"Pass {step.name} failed{place_of(error)}: {type(error).__name__}: {error}. "
                "--debug shows the traceback."
            ) from error
        if dump:
            dump.write(step.name, program)
    return program


def place_of(error: Exception) -> str:
    if notes := getattr(error, "__notes__", None):
        return f" {notes[0]}"
    # If the pass loops over nodes itself, a local named `node` in the traceback shows where it failed.
    place, frame = "", error.__traceback__
    while frame:
        node = frame.tb_frame.f_locals.get("node")
        place, frame = f" at {node}" if isinstance(node, Node) else place, frame.tb_next
    return place
