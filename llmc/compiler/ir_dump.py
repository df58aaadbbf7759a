"""Writes the files of `--dump-ir`."""

from __future__ import annotations

import os
import re
from pathlib import Path

from llmc.compiler.full_disk import WrittenFolder, naming_full_disk
from llmc.compiler.ir import Program, format_program
from llmc.errors import InputError

_START_OF_A_DUMP = re.compile(rb"stage .*:\r?\n  %0 = ")


class IrDump:
    """Writes the program after each pass, numbered, so that `diff` shows each one's effect.

    With `writes=False` it only checks that the files can be written, so that an error comes during planning.
    """

    def __init__(self, folder: Path | None, prefix: str = "", count: int = 0, writes: bool = True) -> None:
        self.folder, self.prefix, self.count, self.writes = folder, prefix, count, writes

    def write(self, name: str, program: Program) -> None:
        if self.folder is not None:
            path = self.folder / re.sub(r"[^\w.-]", "_", f"{self.count:02d}-{self.prefix}{name}.txt")
            _check_writable(path)
            if self.writes:
                with naming_full_disk(WrittenFolder(self.folder, "--dump-ir")):
                    self.folder.mkdir(parents=True, exist_ok=True)
                    path.write_text(format_program(program), encoding="utf-8")
        self.count += 1

    def for_target(self, target: str) -> IrDump:
        return IrDump(self.folder, f"{target}-", self.count, self.writes)


def _check_writable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: {folder} is not a writable folder. Choose another --dump-ir.")
    if os.path.lexists(path) and not _is_dump(path):
        raise InputError(f"--dump-ir would overwrite {path}, which is not an IR dump. Move it, or use another folder.")


def _is_dump(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return not start or bool(_START_OF_A_DUMP.match(start))  # an interrupted dump is empty
