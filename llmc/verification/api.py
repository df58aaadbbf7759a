"""`llmc.verify`. Checking files alone imports neither torch nor transformers."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from llmc.bundle.folder import MANIFEST_NAME
from llmc.compiler.progress import Progress
from llmc.errors import InputError
from llmc.inputs import values
from llmc.runtime.bundle import Bundle
from llmc.verification.gates import check_kl

log = logging.getLogger("llmc")


def verify(
    bundle: str | os.PathLike[str],
    model: str | Path | None = None,
    *,
    adapters: Any = None,
    merge_adapter: str | Path | None = None,
    text: str | Path | None = None,
    windows: int | None = None,
    window: int | None = None,
    max_kl: float | None = None,
    files_only: bool = False,
    self_test: bool = False,
    target: str | None = None,
    device: str | None = None,
    offload: int | None = None,
    threads: int | None = None,
    flexible: bool = False,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Checks a bundle's files, then compares it with its source model. Returns what `llmc verify --json` prints.

    model       the source model, if llmc cannot find it from the manifest or the work cache
    adapters    the adapters to measure besides the base model, by default all: names, or names with their folders
    merge_adapter  the merged adapter's folder, if llmc cannot find it from the work cache
    text        a file to measure on, cut into `windows` runs of `window` tokens; by default a short shipped sample
    max_kl      raises QualityError above this
    files_only  checks sizes and hashes, and nothing else
    self_test   replays the probe that the bundle carries, with no source model; raises QualityError if it fails
    flexible    runs the graph with a dynamic token count, instead of the static graphs one stage at a time
    """
    for name, value, least in (("windows", windows, 1), ("window", window, 2), ("threads", threads, 1)):
        if value is not None and (type(value) is not int or value < least):
            raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    check_limit(max_kl, files_only)
    if files_only and (model or text):
        raise InputError("--files-only runs no model, so it has no use for --model or --text. Remove one or the other.")
    if files_only and (adapters or merge_adapter):
        raise InputError("--files-only runs no model, so it has no use for an adapter. Remove one or the other.")
    opened = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    name = opened.target_name(target)
    if self_test:
        from llmc.runtime.self_test import run

        given = {"model": model, "text": text, "windows": windows, "window": window, "max_kl": max_kl}
        given |= {"adapter": adapters, "merge_adapter": merge_adapter}
        refuse_beside_self_test(**given, files_only=files_only, flexible=flexible, trust_remote_code=trust_remote_code)
        run.check_passed(result := run.self_test(opened, name, device, offload, threads))
        return result
    if files_only:
        return _check_files(opened, target)

    from llmc.verification.long_form import Placement, Sources, measure, text_windows

    if merge_adapter and not any(entry.merged for entry in opened.manifest.adapters):
        raise InputError(f"{opened} was exported without --merge-adapter. Leave it out here too.")
    merged = values.path(merge_adapter) if merge_adapter else None
    sources = Sources(model, trust_remote_code, merged, _chosen_adapters(adapters, opened.manifest.adapter_names))
    ids = text_windows(opened, text, windows, window)
    result = _check_files(opened, name)
    placement = Placement(name, device, offload, threads, flexible)
    result |= measure(opened, sources, ids, placement, progress or Progress())
    result["text"] = Path(text).name if text else None
    if max_kl is not None:
        check_kl(name, result, max_kl)
    return result


def check_limit(max_kl: float | None, files_only: bool) -> None:
    if max_kl is not None and (not isinstance(max_kl, Real) or not float(max_kl) >= 0):
        raise InputError(f"--max-kl must be a number, 0 or more, not {max_kl!r}.")
    if max_kl is not None and files_only:
        raise InputError("--files-only runs no model, so it cannot check --max-kl. Remove one of the two.")


def refuse_beside_self_test(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise InputError(
                f"--self-test runs the bundle's own probe on every graph, so it has no use for "
                f"--{name.replace('_', '-')}. Remove one of the two."
            )


def _chosen_adapters(given: Any, names: Sequence[str]) -> dict[str, Path | None]:
    """Returns the adapters to measure, each with its source's folder if that is given."""
    from llmc.inputs.specs import parse_adapters
    from llmc.runtime.adapters import check_adapter

    items = values.as_list(names if given is None else given)
    bare = [item for item in items if isinstance(item, str) and "=" not in item]
    chosen = {**dict.fromkeys(bare), **parse_adapters([item for item in items if item not in bare])}
    for name in chosen:
        check_adapter(name, names)
    return chosen


def _check_files(bundle: Bundle, target: str | None) -> dict[str, Any]:
    bundle.check_files(target=target)
    files = bundle.files(target)
    present = {path.relative_to(bundle.path).as_posix() for path in bundle.path.rglob("*") if path.is_file()}
    unlisted = sorted(present - {*bundle.manifest.files, MANIFEST_NAME, "report.json", "report.html"})
    if unlisted:
        log.warning("The manifest does not list %d file(s), such as %r.", len(unlisted), unlisted[0])
    return {"files": len(files), "bytes": sum(entry.size for entry in files.values()), "unlisted_files": unlisted}
