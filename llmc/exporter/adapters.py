"""An export's adapters: the checks that come before any weight is read, and what the manifest says of them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmc.bundle.adapters import AdapterEntry
from llmc.compiler.adapters import Adapter, AdapterFolder, fit_adapter, open_adapter
from llmc.compiler.input_files import InputFiles
from llmc.compiler.ir import Program
from llmc.compiler.trace import SourceNetwork
from llmc.errors import UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.runtime.text import CHAT_TEMPLATE_NAME
from llmc.targets.base import Target

log = logging.getLogger("llmc")


@dataclass(frozen=True)
class Adapters:
    merged: Adapter | None = None
    named: Mapping[str, Adapter] = field(default_factory=dict)  # chosen at run time, on top of the merged one

    def __iter__(self) -> Iterator[Adapter]:
        return iter([*filter(None, [self.merged]), *self.named.values()])

    def entries(self, file_digest: Callable[[Path], str]) -> list[AdapterEntry]:
        merged = [_entry(self.merged.folder.path.resolve().name, True, self.merged, file_digest)] if self.merged else []
        return [*merged, *(_entry(name, False, adapter, file_digest) for name, adapter in self.named.items())]

    def warn_of_templates(self, text_folder: Path) -> None:
        """A trainer often saves the chat template that it used beside the adapter."""
        own = text_folder / CHAT_TEMPLATE_NAME
        for template in (adapter.folder.path / CHAT_TEMPLATE_NAME for adapter in self):
            if template.is_file() and (not own.is_file() or template.read_bytes().split() != own.read_bytes().split()):
                log.warning(
                    "%s differs from the model's chat template, and the bundle gets the model's. "
                    "To use it, put it in the model's folder.",
                    template,
                )


@dataclass(frozen=True)
class AdapterFolders:
    merged: AdapterFolder | None = None
    named: Mapping[str, AdapterFolder] = field(default_factory=dict)

    def fit(self, source: SourceNetwork, file_digest: Callable[[Path], str]) -> tuple[SourceNetwork, Adapters]:
        """Returns the network with the merged adapter in its weights, and the adapters as changes to the network."""
        merged = fit_adapter(self.merged, source, file_digest) if self.merged else None
        source = merged.merged_into(source) if merged else source
        return source, Adapters(
            merged, {name: fit_adapter(item, source, file_digest) for name, item in self.named.items()}
        )


def open_adapters(options: ExportOptions, targets: Sequence[Target], inputs: InputFiles) -> AdapterFolders:
    """Refuses a target that cannot switch adapters, and an adapter that llmc cannot apply to any model."""
    for target in targets if options.adapters else ():
        if "adapters" not in target.capabilities().features:
            chips = f" for {', '.join(target.chosen_socs)}" if target.chosen_socs else ""
            raise UnsupportedError(
                f"Target {target.name}{chips} cannot switch adapters at run time, so it takes no --adapter. "
                "Export a bundle for each adapter with --merge-adapter, or choose a target from docs/adapters.md."
            )
    merged = open_adapter(options.merge_adapter, inputs) if options.merge_adapter else None
    return AdapterFolders(merged, {name: open_adapter(path, inputs) for name, path in options.adapters.items()})


def check_adapters_survive(traced: Program, final: Program) -> None:
    """Raises if a pass has put a new linear in the place of an adapted one, or has removed all of an adapter's."""
    adapted = {node.module: node for node in traced.find("linear") if node.updates}
    kept = [update for node in final.find() for update in node.updates]
    names, adapters = {update.name for update in kept}, {name for update in kept for name in update.factors}
    modules = {node.module for node in final.find("linear")}
    for module, node in adapted.items():
        for update in node.updates:
            if not update.factors.keys() <= adapters or (module in modules and update.name not in names):
                raise UnsupportedError(
                    f"A pass dropped the adapters of {module}. Have it edit that node with `replace` or "
                    "`with_weights`, which keep `node.updates`, or use --merge-adapter."
                )


def _entry(name: str, merged: bool, adapter: Adapter, file_digest: Callable[[Path], str]) -> AdapterEntry:
    factors = [matrix.factors for matrix in adapter.matrices.values()]
    return AdapterEntry(
        name=name,
        merged=merged,
        files={path.name: file_digest(path) for path in adapter.folder.files},
        ranks=sorted({item.rank for item in factors}),
        modules=sorted({module.rpartition(".")[2] for module in adapter.matrices}),
        matrices=len(factors),
        parameters=sum(weight.size for item in factors for weight in item),
    )
