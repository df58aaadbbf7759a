"""Opens the checkpoint that the user named: a hub id, a folder or a file in it."""

from __future__ import annotations

import difflib
import logging
import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmc.compiler.checkpoint.files import read_json_object
from llmc.compiler.checkpoint.layout import ENTRY_FILES, Layout, find_layout, no_weights_error, read_tensors
from llmc.compiler.checkpoint.meta_files import PARAMS_NAME, MetaParams, is_meta_form, read_params
from llmc.compiler.checkpoint.quantized import Scheme, read_scheme, unpacked
from llmc.compiler.checkpoint.stored_tensor import StoredTensor
from llmc.compiler.full_disk import WrittenFolder, naming_full_disk
from llmc.compiler.input_files import InputFiles
from llmc.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from llmc.compiler.checkpoint.hub import Snapshot

log = logging.getLogger("llmc")

# What llmc or transformers may read besides the weights. Other files in the folder, such as logs, are free to change.
_SMALL_FILES = (
    *("config.json", PARAMS_NAME, "generation_config.json", "*.index.json", "*.py"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*"),
)


@dataclass
class Checkpoint:
    name: str
    """The hub id, or the folder's name."""
    folder: Path
    """Holds the config and the tokenizer's files."""
    revision: str
    """The hub's commit, or empty."""
    config: dict[str, Any] = field(repr=False)
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict, repr=False)
    """Until `fetch_weights`, a hub model's tensors may be listed but not readable, or not listed at all."""
    weight_files: list[Path] = field(default_factory=list)
    download_bytes: int = 0
    inputs: InputFiles = field(default_factory=InputFiles, repr=False)
    """Its files, watched for changes from before their first read."""
    _pending: tuple[Snapshot, Layout] | None = field(default=None, repr=False)
    scheme: Scheme | None = None
    """How it is quantized, if it is. `tensors` then has each packed matrix as one entry."""
    meta_params: MetaParams | None = field(default=None, repr=False)
    """Set for Meta's own form, whose `config` is made from these."""

    @property
    def config_file(self) -> Path:
        return self.folder / (PARAMS_NAME if self.meta_params else "config.json")

    def list_tensors(self, stored: Mapping[str, StoredTensor]) -> None:
        self.tensors = unpacked(self.scheme, self.meta_params.renamed(stored) if self.meta_params else stored)

    def fetch_weights(self) -> None:
        """Downloads whichever weight files are still on the hub."""
        if self._pending is not None:
            snapshot, layout = self._pending
            with _naming_full_download_disk():
                snapshot.download(layout)
            self.inputs.add(*self.weight_files)
            self.list_tensors(read_tensors(self.folder, layout))
            self.download_bytes, self._pending = 0, None


def open_checkpoint(
    model: str | Path, revision: str | None = None, *, trust_remote_code: bool = False, require_weights: bool = True
) -> Checkpoint:
    """Opens a hub id, a folder or its config.json, reading only small files and headers.

    `trust_remote_code` also downloads a hub model's Python files. Without `require_weights`, a config is enough.
    """
    text = os.path.expanduser(model)  # noqa: PTH111 (Path would drop a leading ./)
    if os.path.exists(text):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        try:
            return _open_folder(_model_folder(Path(text), revision), revision, require_weights)
        except OSError as error:
            raise InputError(f"Cannot read {text}: {error.strerror}. Check its permissions.") from None

    from llmc.compiler.checkpoint import hub

    text = text.removeprefix("https://huggingface.co/").removeprefix("hf://")
    near = _nearest_path(Path(text))
    hint = f" Did you mean {near}?" if near else ""
    if isinstance(model, Path) or not hub.is_hub_id(text) or text.endswith((".json", ".safetensors", ".bin", ".pth")):
        raise InputError(f"{text} does not exist. Name a checkpoint's folder, or a hub id such as owner/model.{hint}")
    try:
        with _naming_full_download_disk():
            snapshot = hub.open_snapshot(text, revision, with_code=trust_remote_code, require_weights=require_weights)
    except InputError as error:
        raise InputError(f"{error}{hint}") from error
    return _open_snapshot(snapshot, require_weights)


def _naming_full_download_disk() -> AbstractContextManager[None]:
    from huggingface_hub import constants

    return naming_full_disk(WrittenFolder(Path(constants.HF_HUB_CACHE), "HF_HOME"))


def _model_folder(path: Path, revision: str | None) -> Path:
    if not path.is_dir():
        if path.suffix.lower() == ".gguf":
            raise no_weights_error(str(path.parent), [path.name])
        in_meta_form = path.suffix == ".pth" and path.with_name(PARAMS_NAME).exists()
        if path.name not in ("config.json", PARAMS_NAME, *ENTRY_FILES) and not in_meta_form:
            raise InputError(f"{path} is not a checkpoint. Name the model's folder, or the config.json in it.")
        # Not resolved first: in the hub's cache, the file is a link into a folder of blobs.
        path = path.parent
    reference = path / "refs" / (revision or "main")
    if (path / "snapshots").is_dir() and not (path / "config.json").exists():
        path = path / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision or "")
    return path.resolve() if ".." in path.parts else path.absolute()


def _open_folder(folder: Path, revision: str | None, require_weights: bool) -> Checkpoint:
    names = {path.name for path in folder.iterdir()}
    name, commit = folder.name, ""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        name, commit = folder.parent.parent.name.removeprefix("models--").replace("--", "/"), folder.name
    elif revision:
        log.warning("Revision %s is ignored, because %s is a local folder.", revision, folder)
    checkpoint = _with_config(name, folder, commit, str(folder), names)
    layout = find_layout(folder, names)
    if layout is None:
        if require_weights:
            raise no_weights_error(str(folder), names)
    elif require_weights or any((folder / file).exists() for file in layout.files):
        checkpoint.weight_files = [folder / file for file in layout.files]
        checkpoint.inputs.add(*checkpoint.weight_files)
        checkpoint.list_tensors(read_tensors(folder, layout))
    return checkpoint


def _open_snapshot(snapshot: Snapshot, require_weights: bool) -> Checkpoint:
    folder, names = snapshot.folder, snapshot.sizes
    checkpoint = _with_config(snapshot.repo, folder, snapshot.commit, snapshot.repo, names)
    layout = find_layout(folder, names)
    if layout is None:
        if require_weights:
            raise no_weights_error(snapshot.repo, names)
        return checkpoint
    checkpoint.weight_files = [folder / file for file in layout.files]
    checkpoint.inputs.add(*checkpoint.weight_files)
    if all(path.exists() for path in checkpoint.weight_files):
        checkpoint.list_tensors(read_tensors(folder, layout))
        return checkpoint
    unlisted = [file for file in layout.files if file not in names]
    if unlisted and require_weights:
        raise InputError(f"{snapshot.repo} lacks the shard {unlisted[0]} on the hub. Try another --revision.")
    checkpoint.list_tensors({} if unlisted else snapshot.remote_tensors(layout))
    checkpoint.download_bytes = snapshot.bytes_to_download(layout)
    checkpoint._pending = (snapshot, layout)
    return checkpoint


def _with_config(name: str, folder: Path, commit: str, where: str, names: Collection[str]) -> Checkpoint:
    inputs = InputFiles()
    inputs.add(*(path for pattern in _SMALL_FILES for path in folder.glob(pattern)))
    in_meta_form = is_meta_form(names) and not any(file.startswith(("model", "pytorch_model")) for file in names)
    if in_meta_form or (PARAMS_NAME in names and "config.json" not in names):
        params = read_params(folder)
        config, scheme = params.config(), params.scheme()
        return Checkpoint(name, folder, commit, config, inputs=inputs, scheme=scheme, meta_params=params)
    config = _read_config(folder, where, names)
    return Checkpoint(name, folder, commit, config, inputs=inputs, scheme=read_scheme(config))


def _read_config(folder: Path, where: str, names: Collection[str]) -> dict[str, Any]:
    if "config.json" not in names:
        error = no_weights_error(where, names)
        if isinstance(error, UnsupportedError):
            raise error
        inner = sorted(folder.glob("*/config.json"))
        remedy = f"Did you mean {inner[0].parent}?" if inner else "Name a folder that save_pretrained wrote."
        raise InputError(f"{where} has no config.json, so it is not a transformers checkpoint. {remedy}")
    return read_json_object(folder / "config.json")


def _nearest_path(path: Path) -> Path | None:
    """Returns an existing path that `path` may be a typo of, or None."""
    found = Path()
    try:
        for part in path.parts:
            if not (found / part).exists():
                near = difflib.get_close_matches(part, [child.name for child in found.iterdir()], n=1, cutoff=0.75)
                if not near:
                    return None
                part = near[0]
            found /= part
    except (OSError, ValueError):
        return None
    return found if path.parts else None
