"""`llmc.Bundle`, a bundle on disk, and `llmc.load`, which opens a session on one."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from llmc.bundle.folder import BundleFolder

if TYPE_CHECKING:
    from llmc.runtime.session import Session


class Bundle(BundleFolder):
    def load(self, **options: Any) -> Session:
        """Opens the bundle for running, with the options of `llmc.load`."""
        return load(self, **options)


def load(
    path: str | os.PathLike[str],
    target: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    offload: int | None = None,
    static: bool = False,
    check_files: bool = True,
    draft_bundle: str | os.PathLike[str] | None = None,
) -> Session:
    """Opens a bundle for running.

    target       one of the bundle's targets, by default its first
    device       `cpu`, `gpu` or `npu`; by default the CPU, if the target runs on one
    threads      CPU threads, by default the engine's choice
    offload      puts only this many chunks on `device`, and the rest of the model on the CPU
    static       runs the static graphs on a CPU too, where the default is one graph with a dynamic token count
    check_files  False checks the files' sizes but not their hashes
    draft_bundle a smaller model with the same vocabulary, which drafts the replies on the CPU
    """
    from llmc.runtime.session import open_session  # `llmc inspect` needs neither NumPy nor a tokenizer

    bundle = path if isinstance(path, Bundle) else Bundle.open(path)
    small = None if draft_bundle is None else Bundle.open(draft_bundle)
    session = open_session(bundle, target, device, threads, offload, static, check_files)
    if small:
        same = session.target if session.target in small.manifest.targets else None
        session.draft_with(open_session(small, same, "cpu", threads, None, False, check_files))
    return session
