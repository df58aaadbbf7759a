"""Checkpoints on the Hugging Face hub: the small files first, and the weights only when asked."""

from __future__ import annotations

import glob
import logging
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors, utils

from llmc.compiler.checkpoint.layout import ENTRY_FILES, Layout, find_layout, merge_shards
from llmc.compiler.checkpoint.meta_files import PARAMS_NAME
from llmc.compiler.checkpoint.safetensors_file import header_length, parse_header
from llmc.compiler.checkpoint.stored_tensor import StoredTensor
from llmc.errors import InputError
from llmc.units import format_size

log = logging.getLogger("llmc")

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")
_SMALL_FILES = (
    *_VOCABULARIES,
    "config.json",
    PARAMS_NAME,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "additional_chat_templates/*.jinja",
    *(name for name in ENTRY_FILES if name.endswith(".json")),
)
_FIRST_REQUEST_BYTES = 1 << 17


@dataclass(frozen=True)
class Snapshot:
    """One commit of a hub repository, and its folder in the hub's cache."""

    repo: str
    folder: Path
    sizes: dict[str, int]
    """The size of each of the repository's files, downloaded or not."""

    @property
    def commit(self) -> str:
        return self.folder.name

    def bytes_to_download(self, layout: Layout) -> int:
        return sum(self.sizes.get(name, 0) for name in layout.files if not (self.folder / name).exists())

    def remote_tensors(self, layout: Layout) -> dict[str, StoredTensor]:
        """Return the tensors as they will be once downloaded, or none if their headers cannot be fetched."""
        if not all(name.endswith(".safetensors") for name in layout.files):
            return {}
        try:
            with ThreadPoolExecutor(8) as pool:
                shards = dict(zip(layout.files, pool.map(self._remote_header, layout.files), strict=True))
        except Exception as error:  # The download reports whatever is really wrong.
            log.debug("Could not read the headers of %s: %s", self.repo, error)
            return {}
        return merge_shards(shards, layout)

    def download(self, layout: Layout) -> None:
        needed, free = self.bytes_to_download(layout), shutil.disk_usage(self.folder).free
        if needed > free:
            raise InputError(
                f"The weights of {self.repo} need {format_size(needed)}, and {constants.HF_HUB_CACHE} has "
                f"{format_size(free)} free. Make room, or set HF_HOME to a folder on a larger disk."
            )
        for name in layout.files:
            if not (self.folder / name).exists():
                log.info("Downloading %s (%s) of %s", name, format_size(self.sizes.get(name, 0)), self.repo)
                with _plain_errors(self.repo, self.commit):
                    hf.hf_hub_download(self.repo, name, revision=self.commit)

    def _remote_header(self, name: str) -> dict[str, StoredTensor]:
        path = self.folder / name
        head = self._first_bytes(name, _FIRST_REQUEST_BYTES)
        length = header_length(head, path)
        if len(head) < 8 + length:
            head = self._first_bytes(name, 8 + length)
        return parse_header(head[8 : 8 + length], length, path, self.sizes[name])

    def _first_bytes(self, name: str, count: int) -> bytes:
        """Return a remote file's first `count` bytes.

        A mirror may ignore the range and send the whole file. This stops reading it, whereas the hub client's
        `parse_safetensors_file_metadata` would hold all of it in memory.
        """
        url = hf.hf_hub_url(self.repo, name, revision=self.commit)
        headers = utils.build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        data = bytearray()
        with hf.get_session().stream("GET", url, headers=headers, timeout=20, follow_redirects=True) as response:
            response.raise_for_status()
            for block in response.iter_bytes():
                data += block
                if len(data) >= count:
                    break
        return bytes(data[:count])


def is_hub_id(text: str) -> bool:
    try:
        utils.validate_repo_id(text)
    except errors.HFValidationError:
        return False
    return True


def open_snapshot(repo: str, revision: str | None, *, with_code: bool, require_weights: bool) -> Snapshot:
    """Returns a snapshot of the repository, with its small files downloaded.

    A fully cached model is used without the network, unless `revision` names a branch or tag, which can move.
    """
    patterns = [*_SMALL_FILES, *(["*.py"] if with_code else [])]
    cached = _cached_snapshot(repo, revision)
    whole = cached is not None and _is_whole(cached, patterns)
    if cached and whole and revision in (None, cached.commit):
        return cached
    try:
        with _plain_errors(repo, revision), _without_progress_bars():
            # List the files first: when access is refused, snapshot_download silently returns whatever is cached.
            listing = hf.HfApi().list_repo_tree(repo, revision=revision, recursive=True)
            sizes = {file.path: file.size for file in listing if isinstance(file, hf.RepoFile)}
            nested = [glob.escape(name) for name in sizes if "/" in name and not _is_wanted(name, patterns)]
            folder = hf.snapshot_download(repo, revision=revision, allow_patterns=patterns, ignore_patterns=nested)
    except InputError as error:
        if cached and (_has_weights(cached) or not require_weights):
            log.warning("Could not check %s on the hub, so its cached files are used as they are.", repo)
            log.debug("%s", error)
            return cached
        raise
    return Snapshot(repo, Path(str(folder)), sizes)


def _cached_snapshot(repo: str, revision: str | None) -> Snapshot | None:
    found = (hf.try_to_load_from_cache(repo, name, revision=revision) for name in ("config.json", PARAMS_NAME))
    if (config := next((path for path in found if isinstance(path, str)), None)) is None:
        return None
    folder = Path(config).parent
    files = filter(Path.is_file, folder.rglob("*"))
    return Snapshot(repo, folder, {path.relative_to(folder).as_posix(): path.stat().st_size for path in files})


def _has_weights(cached: Snapshot) -> bool:
    layout = find_layout(cached.folder, cached.sizes)
    return layout is not None and all((cached.folder / name).exists() for name in layout.files)


def _is_wanted(name: str, patterns: list[str]) -> bool:
    """Returns whether a pattern matches `name` at the same folder depth, so that `*.model` skips subfolders."""
    return any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def _is_whole(cached: Snapshot, patterns: list[str]) -> bool:
    if not _has_weights(cached):
        return False
    try:
        listed = [file.path for file in hf.get_cached_repo_tree(cached.repo, revision=cached.commit)]
    except errors.CachedRepoTreeNotFoundError:
        # transformers fetches file by file and leaves no listing, only a note of each file that it did not find.
        if hf.try_to_load_from_cache(cached.repo, "generation_config.json", revision=cached.commit) is None:
            return False
        needed = [_VOCABULARIES, ["tokenizer_config.json"], *([["*.py"]] if "*.py" in patterns else [])]
        return all(any(_is_wanted(name, list(group)) for name in cached.sizes) for group in needed)
    wanted = (name for name in listed if _is_wanted(name, patterns))
    return all(name in cached.sizes or name in ENTRY_FILES for name in wanted)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    if utils.are_progress_bars_disabled() or "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ:
        yield
        return
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()


@contextmanager
def _plain_errors(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = _explain(error, repo, revision)
        if message is None:
            raise
        raise InputError(message) from error


def _explain(error: BaseException, repo: str, revision: str | None) -> str | None:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}. Give a branch, a tag or a commit of it."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"A file of {repo} is missing on the hub ({error.response.url}). Try another --revision."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403, 404):
            return (
                f"{repo} is not a folder here, and the hub has no such model that you may read (HTTP {status}). "
                f"Check the spelling. If it is private or gated, {log_in}."
            )
        return f"The hub answered HTTP {status} for {repo}. Try again later, or name a local folder."
    if constants.HF_HUB_OFFLINE:
        return (
            f"{repo} is not a folder here, is not fully cached, and HF_HUB_OFFLINE is set. "
            "Unset it to download the model, or name a local folder."
        )
    if isinstance(error, errors.HTTPError | ConnectionError | TimeoutError | errors.FileMetadataError):
        return (
            f"{repo} is not a folder here, is not fully cached, and {constants.ENDPOINT} cannot be reached "
            f"({error}). Check the network, or name a local folder."
        )
    if isinstance(error, OSError):
        return f"Cannot download {repo} into {constants.HF_HUB_CACHE}: {error}. Try again, or set HF_HOME elsewhere."
    return None
