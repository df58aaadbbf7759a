"""`llmc verify`: measures a bundle against its source model on the user's text."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llmc.bundle.adapters import AdapterEntry
from llmc.bundle.manifest import Manifest, SourceModel
from llmc.compiler.adapters import fit_adapter
from llmc.compiler.full_disk import naming_full_disk
from llmc.compiler.heap import release_memory
from llmc.compiler.progress import Progress
from llmc.compiler.trace import SourceNetwork
from llmc.compiler.work_cache import WorkCache, digest
from llmc.errors import InputError, UnsupportedError
from llmc.inputs.textfile import open_text
from llmc.runtime.bundle import Bundle
from llmc.runtime.engines import open_engine
from llmc.runtime.engines.base import Engine
from llmc.runtime.placement import choose_device, place_stages
from llmc.runtime.text import Tokenizer
from llmc.verification.comparison import Logits, Loss, summarize
from llmc.verification.probe import sample_ids
from llmc.verification.reference import Reference
from llmc.verification.scoring import batches, chunk_errors, reference_states, score_stages, score_whole
from llmc.verification.sources import changing_passes, find_adapter, find_source

log = logging.getLogger("llmc")

WINDOWS, WINDOW = 8, 512
SAMPLE_TOKENS = 1024

_SPARE_TOKENS = 256  # near the place where reading stopped, tokens may differ from the whole text's


@dataclass(frozen=True)
class Placement:
    target: str
    device: str | None
    offload: int | None
    threads: int | None
    flexible: bool


@dataclass(frozen=True)
class Sources:
    """Where the user says that the bundle's sources are. None leaves it to the manifest and the work cache."""

    model: str | Path | None
    trust_remote_code: bool
    merged_adapter: Path | None
    adapters: Mapping[str, Path | None]  # those to measure


@dataclass(frozen=True)
class _Source:
    network: SourceNetwork
    model: SourceModel  # its `files` are the key of the cached reference


def text_windows(bundle: Bundle, text: str | Path | None, windows: int | None, window: int | None) -> Tensor:
    """Returns the text's first tokens as [windows, tokens]."""
    context = bundle.manifest.context
    length = window or min(WINDOW, context)
    if not 2 <= length <= context:
        raise InputError(f"A window of {length} tokens does not fit this bundle's cache of {context}. Lower --window.")
    count = windows or (WINDOWS if text else min(WINDOWS, max(1, SAMPLE_TOKENS // length)))
    if not text:
        if count * length > SAMPLE_TOKENS:
            raise InputError(
                f"The shipped sample gives {SAMPLE_TOKENS} tokens. For {count} x {length}, name a file with --text."
            )
        return torch.tensor(sample_ids(bundle, count * length)).view(count, length)
    ids = _leading_tokens(bundle, text, count * length)
    if len(ids) < 2:
        raise InputError(f"{text} holds {len(ids)} token(s), and the comparison needs at least 2. Give a longer text.")
    if len(ids) < count * length:
        length = min(length, len(ids))
        count = len(ids) // length
        log.warning(
            "%s holds only %d tokens, so the figures rest on %d window(s) of %d.", text, len(ids), count, length
        )
    return torch.tensor(ids[: count * length]).view(count, length)


def _leading_tokens(bundle: Bundle, path: str | Path, count: int) -> list[int]:
    if not Tokenizer.exists(bundle.path):
        raise InputError(f"{bundle.path} has no tokenizer, so it takes no text. Leave out --text to use random ids.")
    tokenizer, text, ids = Tokenizer(bundle.path), "", list[int]()
    with open_text(path) as file:
        while len(ids) < count + _SPARE_TOKENS and (more := file.read(max(len(text), 2**16))):
            text += more
            ids = tokenizer.encode(text, special_tokens=False)
    if (highest := max(ids[:count], default=0)) >= bundle.manifest.model.vocab_size:
        raise InputError(
            f"{path} holds {tokenizer.decode([highest], True)!r}, which is not in the model's vocabulary. Remove it."
        )
    return ids[:count]


def measure(bundle: Bundle, sources: Sources, ids: Tensor, where: Placement, progress: Progress) -> dict[str, Any]:
    engine = open_engine(bundle, where.target, where.threads)
    device = choose_device(engine, where.device)
    devices = place_stages(engine, device, where.offload)
    whole = _runs_whole(engine, where, device)
    if changed_by := changing_passes(bundle.manifest):
        log.warning("%s changed this model on purpose, and the figures include that change.", ", ".join(changed_by))
    figures = {}
    with WorkCache() as cache, cache.inputs.checked(), naming_full_disk(cache.disk):
        for adapter, source in _references(bundle.manifest, sources, cache).items():
            engine.use_adapter(adapter)
            figures[adapter] = _compare(engine, None if whole else devices, source, ids, cache, progress)
    return {
        "model": bundle.manifest.model.name,
        "target": where.target,
        "device": device,
        "engine": engine.devices()[device],
        "graphs": "flexible" if whole else "static",
        "windows": ids.shape[0],
        "window": ids.shape[1],
        **figures.pop(None),
        "adapters": figures,
        "changed_by": changed_by,
    }


def _references(manifest: Manifest, sources: Sources, cache: WorkCache) -> dict[str | None, _Source]:
    """Returns the source of the base model, under None, and of each adapter that is to be measured."""
    checkpoint = find_source(manifest.model, sources.model, cache, sources.trust_remote_code)
    # The manifest does not hash a checkpoint's own code, and the reference depends on it.
    code = {path.name: cache.input_digest(path) for path in checkpoint.folder.glob("*.py") if sources.trust_remote_code}
    network = SourceNetwork(checkpoint, cache.input_digest, sources.trust_remote_code)
    base = _Source(network, replace(manifest.model, files={**manifest.model.files, **code}))

    def adapted(entry: AdapterEntry, given: Path | None) -> _Source:
        adapter = fit_adapter(find_adapter(entry, given, cache), base.network, cache.input_digest)
        files = {"base": digest(base.model.files), **entry.files}
        return _Source(adapter.merged_into(base.network), replace(base.model, files=files))

    for entry in manifest.adapters:
        base = adapted(entry, sources.merged_adapter) if entry.merged else base
    entries = {entry.name: entry for entry in manifest.adapters if not entry.merged}
    return {None: base, **{name: adapted(entries[name], given) for name, given in sources.adapters.items()}}


def _compare(
    engine: Engine, devices: Sequence[str] | None, source: _Source, ids: Tensor, cache: WorkCache, progress: Progress
) -> dict[str, Any]:
    """Returns the figures of the static graphs on `devices`, or with None those of the flexible graph."""
    transformers = Reference(source.network)
    if transformers.vocabulary != engine.manifest.model.vocab_size:
        raise UnsupportedError(
            "A pass changed the size of the vocabulary, so the logits cannot be compared with the source's. "
            "The export's own check, in report.json, covers this bundle."
        )
    losses: list[Loss] = []
    chunks: list[dict[str, Any]] = []
    name = next(name for name, entry in engine.manifest.targets.items() if entry is engine.target)
    adapter = f" with {engine.adapter_name}" if engine.adapter_name else ""
    for batch in batches(ids):
        with progress.task(f"Running transformers{adapter}", 1) as advance:
            states = reference_states(transformers, source.model, batch, cache, advance)
        release_memory()
        reference = Logits(states.final, transformers.vocabulary, transformers.logits)
        losses.append(Loss(batch))
        with progress.task(f"Running {name}{adapter}", 1) as advance:
            if devices is None:
                score_whole(engine, batch, reference, losses[-1], advance)
            else:
                outputs = score_stages(engine, devices, batch, reference, losses[-1], advance)
                chunks = chunks or chunk_errors(engine, outputs, states)
    return {**summarize(losses), "chunks": chunks, "error_enters": _where_error_enters(chunks)}


def _runs_whole(engine: Engine, where: Placement, device: str) -> bool:
    if where.flexible and not engine.target.flexible:
        raise UnsupportedError(f"The {where.target} target has static graphs only. Leave out --flexible.")
    if where.flexible and device != "cpu":
        raise UnsupportedError("The flexible graph runs on a CPU only. Leave out --flexible or --device.")
    return where.flexible or not engine.target.stages


def _where_error_enters(chunks: list[dict[str, Any]]) -> str | None:
    broken = next((chunk for chunk in chunks if math.isinf(chunk["error"])), None)
    worst = broken or max(chunks, key=lambda chunk: chunk["added"], default=None)
    return worst["name"] if worst else None
