"""Opens a checkpoint's files, and reports failed downloads: empty files, Git LFS pointers and HTML pages."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any

from llmc.errors import InputError
from llmc.inputs.textfile import open_binary, read_limited

MAX_HEADER_BYTES = 32_000_000
"""The size limit for a weight file's header, a shard index or a config. Real ones are a few hundred kB at most."""

_LFS_POINTER = "version https://git-lfs"
GET_AGAIN = "Download or copy the file again."


def open_weights(path: Path) -> io.BufferedReader:
    if not path.is_file():
        state = "is a link to a file that is gone" if path.is_symlink() else "is missing"
        raise InputError(f"{path} {state}. {GET_AGAIN}")
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    try:
        _refuse_stand_in(path, file.read(64).decode("latin-1"))
    except InputError:
        file.close()
        raise
    file.seek(0)
    return file


def read_json_object(path: Path) -> dict[str, Any]:
    with open_binary(path) as file:
        data = read_limited(file, path, MAX_HEADER_BYTES)
    _refuse_stand_in(path, data[:64].decode("latin-1"))
    try:
        content = json.loads(data)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text, as JSON must be. Save it in UTF-8, or get it again.") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct it, or get it again."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} holds nesting or numbers too large to read. {GET_AGAIN}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. {GET_AGAIN}")
    return content


def _refuse_stand_in(path: Path, head: str) -> None:
    if not head:
        raise InputError(f"{path} is empty. {GET_AGAIN}")
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")
    if head[:64].lstrip().lower().startswith(("<!doctype", "<html")):
        raise InputError(f"{path} is a web page, not the file itself. Download it with `hf download`.")
