"""Takes files in and out of a job's folder."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from llmc.errors import Error


def copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def link(source: Path, destination: Path) -> None:
    """Hard-links a file that will only be read, or copies it if the file system cannot."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination)
    except OSError:
        copy(source, destination)


def move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)


def check_made(title: str, files: Iterable[str], folder: Path) -> None:
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise Error(f"The {title} ended without writing {', '.join(missing)}.")
