"""One export, from the options to the published bundle."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Self

from llmc.compiler.cache import WorkCache
from llmc.compiler.capabilities import common
from llmc.compiler.checkpoint import open_checkpoint
from llmc.compiler.pipeline import Context
from llmc.compiler.progress import Progress
from llmc.compiler.trace import SourceNetwork, trace
from llmc.exporter import record
from llmc.exporter.compilation import compile_program
from llmc.exporter.custom_passes import CustomPasses
from llmc.exporter.destination import check_destination, draft_bundle
from llmc.exporter.jobs import run_jobs
from llmc.exporter.monitor import Monitor
from llmc.exporter.targets import open_targets
from llmc.exporter.text_files import write_text_files
from llmc.inputs.options import ExportOptions
from llmc.runtime.bundle import Bundle, write_manifest
from llmc.runtime.manifest import Manifest, SourceModel


class Export:
    def __init__(self, options: ExportOptions, progress: Progress | None = None) -> None:
        self.options = options
        self.monitor = Monitor(progress or Progress())
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(self.monitor)
        self.cache = self._stack.enter_context(WorkCache())
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def run(self) -> Bundle:
        options = self.options
        targets = open_targets(options)
        checkpoint = open_checkpoint(options.model, options.revision, trust_remote_code=options.trust_remote_code)
        output = options.output or Path(checkpoint.name.rpartition("/")[2] + "-llmc")
        check_destination(output, options.force)
        checkpoint.fetch_weights()
        source = SourceNetwork(checkpoint, self.cache.file_digest, options.trust_remote_code)
        traced = trace(source, max(shape.cache for shape in options.shapes), 512)
        context = Context(common([target.capabilities() for target in targets]), self.cache, self.monitor)
        custom = CustomPasses(options.passes)
        compiled = compile_program(traced.program, options, targets, custom, context)
        with draft_bundle(output, options.force) as folder:
            write_text_files(checkpoint.folder, checkpoint.config, folder, options.trust_remote_code)
            for item in compiled.lowered:
                run_jobs(
                    item.target.name, item.build.jobs, folder / item.target.name, options, 1, self.cache, self.monitor
                )
                item.target.finish(folder)
            graph = compiled.quantized.graph
            model = SourceModel(
                checkpoint.name,
                source.model_type,
                checkpoint.revision,
                {},
                len(graph.layers),
                graph.find("embedding")[0].size,
                graph.output.size,
                traced.parameters,
            )
            write_manifest(
                folder,
                Manifest(
                    model,
                    str(options.precision),
                    [str(shape) for shape in options.shapes],
                    {item.target.name: item.build.entry for item in compiled.lowered},
                    record.resolved_recipe(options, checkpoint.name, custom.describe(), False, self.cache),
                    record.versions(targets),
                    record.file_entries(folder),
                ),
            )
        return Bundle.open(output)
