"""`--prompt-cache`, which `llmc run` and `llmc chat` share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llmc.errors import InputError

if TYPE_CHECKING:
    from llmc.runtime.session import Session

prompt_cache_option = click.option(
    "--prompt-cache", metavar="FILE", help="Start from the KV cache in this file if it exists, and save it at the end."
)


def use_prompt_cache(session: Session, file: str | None, system: str | None, options: Mapping[str, Any]) -> None:
    """Restores the file now if it exists, and saves the session to it when the command ends."""
    if file is None:
        return
    path = Path(file).expanduser()
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: {path.parent} is not a writable folder. Choose another place.")
    session.decoder.check_saveable()
    if path.exists():
        session.restore(path)
    if system is not None or options["tools"] or options["documents"]:
        start = [] if system is None else [{"role": "system", "content": system}]
        shared = {name: options[name] for name in ("tools", "describe_tools", "documents", "template_args", "template")}
        if options["tool_choice"] == "none":
            shared["tools"] = None
        session.decoder.likely_prompt = session.encode([*start, {"role": "user", "content": "?"}], **shared)

    @click.get_current_context().call_on_close
    def save() -> None:
        if session.decoder.cached_tokens:
            session.save(path)
