"""The `mediatek` target."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from llmc.bundle import manifest
from llmc.bundle.ports import Interface, PortEntry
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.errors import InputError, UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.passes.activations import ObserveRanges, ShrinkFirstToken
from llmc.passes.staging import AssignCache, Specialize, SplitHead
from llmc.runtime.text import Tokenizer
from llmc.targets.base import Build, Checking, Job, Target, graph_name, stage_entry
from llmc.targets.executorch.costs import portable_checking_seconds, running_memory
from llmc.targets.executorch.form import Form
from llmc.targets.executorch.quantization import HEADROOM
from llmc.targets.executorch.rules import RULES
from llmc.targets.interface import ATTENTION_FEATURES, StateLayout, stage_interfaces
from llmc.targets.mediatek import costs, launch, text
from llmc.targets.mediatek.files import EMBEDDING_FILE, write_chunk, write_embedding
from llmc.targets.mediatek.method import ChunkFile
from llmc.targets.mediatek.sdk import Sdk
from llmc.targets.mediatek.staging import EvenChunk, check_shapes, check_stages
from llmc.targets.stock_text import warn_of_differences
from llmc.units import GIB

RUNNER = "MediaTek's runner"


class MediaTekTarget(Target):
    name = "mediatek"
    precisions = (Precision.A16W4, Precision.A16W8, Precision.FP16, Precision.FP32)
    socs = ("mt6989", "mt6991", "mt6993")
    packages = ("executorch",)
    copies_text_files = True
    cache_precisions = ("fp32",)
    one_cache_size = True

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        self.require_packages(extra="executorch")
        check_shapes(options.shapes)
        if len(self.chosen_socs) > 1:
            raise InputError(
                f"A mediatek folder is for one chip. Export once for each of {', '.join(self.chosen_socs)}."
            )
        self.soc = next(iter(self.chosen_socs), None)
        if self.soc and not options.precision.quantized:
            raise UnsupportedError(
                f"MediaTek's compiler would run {options.precision} in float16, unchecked. Use -p A16W4 or A16W8."
            )
        self.form = replace(Form.of(options.precision, False), kernels="delegate" if self.soc else "portable")
        self.sdk = Sdk.find(self.soc) if self.soc and not options.dry_run else None

    @property
    def computes(self) -> str:
        precision = self.options.precision
        arithmetic = (
            f"int{precision.weight_bits} weights; activations are rounded to calibrated int16 grids between ops"
            if self.form.static
            else f"float{precision.weight_bits} weights"
        )
        kernels = (
            f"compiled for the NPU of {self.soc}" if self.soc else "each op runs in float32 on the portable kernels"
        )
        return f"{arithmetic}; {kernels}"

    def capabilities(self) -> Capabilities:
        return Capabilities(
            ops=frozenset({"input", *RULES}),
            groups={4: (None,), 8: (None,)},
            float_bits=() if self.soc else (16, 32),
            signed_scales=False,
            short_groups=False,
            static_activations=self.form.static,
            features=ATTENTION_FEATURES - {"position_switch"},  # the runner keeps its KV cache across LongRoPE's switch
            max_file_bytes=2 * GIB,
        )

    def state_layout(self) -> StateLayout:
        return StateLayout("float32")

    def passes(self) -> list[Pass]:
        shapes = self.options.shapes
        ranges = [ShrinkFirstToken(shapes[0].cache), ObserveRanges()] if self.form.static else []
        return [*ranges, EvenChunk(self.options.chunks), SplitHead(), AssignCache(), Specialize(shapes)]

    def build(self, program: Program) -> Build:
        check_stages(program)
        embedding, chunks = program.stages[0], self._chunk_files(program)
        table = embedding.graph.output.weight
        look_ups = [manifest.GraphFile(shape.tokens, 0, self.path(EMBEDDING_FILE)) for shape in embedding.shapes]
        ports = Interface([PortEntry("ids", "ids")], [PortEntry("hidden", "hidden")])
        stages = [
            replace(stage_entry(embedding, look_ups, ports), weight_bytes=4 * table.size),
            *map(self._entry, chunks),
        ]
        jobs = [
            Job(
                "embedding",
                partial(write_embedding, table),
                (EMBEDDING_FILE,),
                memory=costs.tokenizer_memory(table.rows),
                size=4 * table.size,
                work=1e-8 * table.size,
                stored={embedding.name: 4 * table.size},
            ),
            *map(self._job, chunks),
        ]
        window = chunks[0].window
        leading = ["hidden", "mask", *(["window_mask"] if window else []), "rotary"]
        files = {
            stage.graphs[0].file: {
                "inputs": [*leading, *stage.interface.find("state_in")],
                "outputs": [port.name for port in stage.interface.outputs],
            }
            for stage in stages[1:]
        }
        settings = {"files": files, "backends": [], "width": table.shape[1], "window": window}
        return Build(manifest.TargetEntry("mediatek", self.computes, "returned", stages, settings=settings), jobs)

    def complete(self, program: Program, build: Build, bundle: Path) -> Build:
        folder, chunks = bundle / self.name, self._chunk_files(program)
        flags, wrapping = launch.model_flags(program, chunks, max(self.options.shapes)), text.Wrapping()
        if Tokenizer.exists(bundle):
            tokenizer = Tokenizer(bundle)
            flags |= text.write_tokenizer(bundle, folder, tokenizer, program.vocabulary)
            wrapping = text.chat_wrapping(tokenizer)
            del tokenizer  # the trial loads its own
            remedy = "It takes only text, so use -t executorch with a runner of your own."
            warn_of_differences(bundle, folder, "pytorch_tokenizers", RUNNER, None, remedy)
        else:
            logging.getLogger("llmc").warning("The model has no tokenizer, and %s cannot start without one.", RUNNER)
        launch.write_script(folder, flags, wrapping)
        if self.sdk:
            from llmc.targets.executorch.partitioned import backends_of

            backends = sorted({name for chunk in chunks for name in backends_of(folder / chunk.name)})
            build = replace(build, entry=replace(build.entry, settings=build.entry.settings | {"backends": backends}))
        return super().complete(program, build, bundle)

    def checking_for(self, program: Program, build: Build) -> Checking:
        if not self.soc:
            return self.checking()
        if backends := build.entry.settings["backends"]:
            from llmc.runtime.engines.executorch import missing_backends

            if not missing_backends(backends):
                return self.checking()
        note = f"The files were only compiled, for {self.soc}. An export without --soc checks the same graphs here."
        return replace(self.checking(), runs=False, note=note)

    def checking(self) -> Checking:
        if not self.form.static:
            return Checking(0.001, positions_from_mask=True)
        # The portable kernels decode every weight at every step, so each further step is dear.
        note = "" if self.soc else "Run on the portable kernels, which round to int16 and compute in float32."
        return Checking(0.1, max_tokens=64, note=note, positions_from_mask=True, int16_headroom=HEADROOM)

    def tool_versions(self) -> dict[str, str]:
        return {f"mediatek {name}": version for name, version in self.sdk.versions.items()} if self.sdk else {}

    def engine_memory(self, stage: Stage) -> int:
        return running_memory(stage, self.form)

    def checking_seconds(self, program: Program) -> float:
        return 0.0 if self.soc else portable_checking_seconds(program)

    def warnings(self) -> list[str]:
        if self.soc:
            return []
        return [
            "With no --soc, the mediatek files run on ExecuTorch's portable kernels, which serve to check them and "
            f"are too slow to use. For the NPU, add --soc and one of {', '.join(self.socs)}."
        ]

    def _chunk_files(self, program: Program) -> list[ChunkFile]:
        stages, interfaces = program.with_role("chunk"), stage_interfaces(program, self.state_layout())
        window, digits = max(node.attrs["window"] for node in program.find("attention")), len(str(len(stages) - 1))
        files = [
            ChunkFile(f"chunk{number:0{digits}}.pte", stage, interfaces[stage.name], window)
            for number, stage in enumerate(stages)
        ]
        return [*files[:-1], replace(files[-1], heads=program.with_role("head"))]

    def _entry(self, chunk: ChunkFile) -> manifest.StageEntry:
        """Its ports are those of the engine, which makes the runner's masks and shifted caches from them."""
        stage, file, states = chunk.stage, self.path(chunk.name), chunk.interface.states
        states = [*states[0::2], *states[1::2]]
        inputs = [PortEntry("hidden", "hidden"), PortEntry("positions", "positions"), PortEntry("count", "count")]
        inputs += [PortEntry(f"past_{state.name}", "state_in", state.name) for state in states]
        outputs = [PortEntry("logits", "logits") if chunk.heads else PortEntry("hidden", "hidden")]
        outputs += [PortEntry(f"new_{state.name}", "state_out", state.name) for state in states]
        graphs = [
            manifest.GraphFile(shape.tokens, shape.cache, file, graph_name(stage, shape.tokens, shape.cache))
            for shape in stage.shapes
        ]
        entry = stage_entry(stage, graphs, Interface(inputs, outputs, chunk.interface.states))
        return replace(entry, weight_bytes=sum(item.weight_bytes for item in (stage, *chunk.heads)))

    def _job(self, chunk: ChunkFile) -> Job:
        stored = costs.weight_bytes(chunk, self.form)
        return Job(
            chunk.stage.name + (f" for {self.soc}" if self.soc else ""),
            partial(write_chunk, chunk, self.form, self.sdk),
            (chunk.name,),
            isolated=True,
            memory=costs.lowering_memory(chunk, self.form),
            size=sum(stored.values()) + costs.graph_bytes(chunk, self.form),
            stored=stored,
            work=costs.lowering_seconds(chunk, self.form),
        )
