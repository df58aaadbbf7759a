"""One export, from the options to the published bundle."""

from __future__ import annotations

import logging
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from huggingface_hub import constants as hub

from llmc.bundle.folder import write_manifest
from llmc.compiler.full_disk import WrittenFolder, naming_full_disk
from llmc.compiler.heap import release_memory
from llmc.compiler.progress import Progress
from llmc.compiler.work_cache import WorkCache
from llmc.exporter import record
from llmc.exporter.compilation import Compilation, compile_program
from llmc.exporter.destination import draft_bundle, output_disk
from llmc.exporter.jobs import run_jobs
from llmc.exporter.monitor import Monitor
from llmc.exporter.planning import sizing
from llmc.exporter.planning.plan import Plan
from llmc.exporter.planning.preparation import Preparation, prepare, trace_model
from llmc.exporter.report.figures import make_report, write_report
from llmc.exporter.targets import with_context_shapes
from llmc.inputs.options import ExportOptions
from llmc.runtime.bundle import Bundle
from llmc.units import format_memory
from llmc.verification.export_check import Subject, verify_export
from llmc.verification.sources import changing_passes, remember_adapter, remember_source

log = logging.getLogger("llmc")


class Export:
    """One export. Use it in a `with` block, and call `plan`, `run`, or both in that order."""

    def __init__(self, options: ExportOptions, progress: Progress | None = None) -> None:
        self.options = with_context_shapes(options)
        self.monitor = Monitor(progress or Progress())
        self._digests: dict[Path, Future[str]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.monitor)
            self.cache = stack.enter_context(WorkCache())
            self._text_folder = stack.enter_context(self.cache.scratch())
            self._hashing = ThreadPoolExecutor(1)
            stack.callback(self._hashing.shutdown, cancel_futures=True)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def plan(self) -> Plan:
        return self._prepared.plan

    def run(self) -> Bundle:
        plan = self.plan()
        disk = output_disk(plan.output)
        plan.check_machine(self.cache.root, Path(hub.HF_HUB_CACHE))
        with self.cache.inputs.checked():
            prepared = self._with_weights(self._prepared)
        with (
            draft_bundle(plan.output, self.options.force) as folder,
            self._naming_causes(replace(disk, draft=folder)),
            disk.writing(folder),
            prepared.custom.naming_faults(),
        ):
            self._fill(folder, prepared)
            manifest = Bundle.open(folder).manifest
            remember_source(manifest.model, prepared.model.checkpoint.folder, self.cache)
            for entry, adapter in zip(manifest.adapters, prepared.model.adapters, strict=True):
                remember_adapter(entry, adapter.folder.path, self.cache)
        if plan.max_memory and self.monitor.peak > plan.max_memory:
            log.warning("The export took %s, more than planned and allowed.", format_memory(self.monitor.peak))
        return Bundle.open(plan.output)

    @cached_property
    def _prepared(self) -> Preparation:
        with self._naming_causes():
            return prepare(self.options, self.cache, self.monitor, self._text_folder, self._file_digest)

    @contextmanager
    def _naming_causes(self, *written: WrittenFolder) -> Iterator[None]:
        """Reports a changed input or a full disk as such, instead of the failure that it caused."""
        temporary = WrittenFolder(Path(tempfile.gettempdir()), "TMPDIR")
        with (
            self.cache.inputs.checked(),
            naming_full_disk(*written, self.cache.disk, temporary),
            self.cache.disk.writing(self._text_folder),
        ):
            yield

    def _file_digest(self, path: Path) -> str:
        return self._start_hashing(path).result()

    def _start_hashing(self, path: Path) -> Future[str]:
        if path not in self._digests:
            self._digests[path] = self._hashing.submit(self.cache.input_digest, path)
        return self._digests[path]

    def _with_weights(self, prepared: Preparation) -> Preparation:
        checkpoint = prepared.model.checkpoint
        if checkpoint.download_bytes:
            with self.monitor.task("Downloading"):
                checkpoint.fetch_weights()
                model = trace_model(checkpoint, self.options, prepared.adapter_folders, self._file_digest)
                prepared = replace(prepared, model=model)
        for path in checkpoint.weight_files:
            self._start_hashing(path)
        for adapter in prepared.model.adapters:
            adapter.check_copies()
        return prepared

    def _fill(self, folder: Path, prepared: Preparation) -> None:
        options, plan, context = prepared.options, prepared.plan, prepared.context
        traced = prepared.model.trace.program
        compiled = compile_program(traced, options, prepared.targets, prepared.custom, context, plan.spare_bytes)
        release_memory()
        for file in filter(Path.is_file, self._text_folder.rglob("*")):
            copy = folder / file.relative_to(self._text_folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        finished = []
        for item in compiled.lowered:
            name, disk = item.target.name, output_disk(plan.output)
            self.monitor.job_seconds[name] = run_jobs(
                name, item.build.jobs, folder / name, options, plan.memory.workers, self.cache, self.monitor, disk
            )
            finished.append(replace(item, build=item.target.complete(item.program, item.build, folder)))
            disk.check_room(folder)  # some vendors' writers silently truncate a file on a full disk
            release_memory()
        compiled = replace(compiled, lowered=finished)
        with self.monitor.task("Hashing"):
            write_manifest(folder, record.make_manifest(folder, options, prepared, compiled, self._file_digest))
        verification = self._verify(folder, prepared, compiled) if options.verify else None
        write_report(folder, make_report(plan, compiled, folder, self.monitor, context.findings, verification))
        sizing.check_size(folder, options.targets, options.max_size)

    def _verify(self, folder: Path, prepared: Preparation, compiled: Compilation) -> dict[str, Any]:
        bundle = Bundle.open(folder)
        source, changed_by = prepared.model.source, changing_passes(bundle.manifest)
        programs = compiled.traced, compiled.float_program, compiled.lowered
        subject = Subject(bundle, source, *programs, changed_by, prepared.model.adapters.named)
        result = verify_export(subject, prepared.context, prepared.plan.memory.verification_room, self.options.max_kl)
        write_manifest(folder, record.with_probes(folder, bundle.manifest))
        return result
