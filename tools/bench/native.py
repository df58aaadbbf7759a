"""The `native` target beside llama.cpp, onnxruntime-genai and OpenVINO GenAI, its footprint, and draft bundles."""

from __future__ import annotations

import random
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import llmc
from llmc.runtime.engines.native.library import kernel_sets
from tools.bench import llama_cpp, pages
from tools.bench.exporting import DATA_FREE, exporters
from tools.bench.measure import measure
from tools.bench.running import THREADS, Driver, read_speeds, start_driver, timed_round
from tools.bench.workspace import DRIVERS, ROOT, Workspace, folder_megabytes

_CONTEXT, _LONG_PROMPT = 4096, 4000
_GENAI = {"onnxruntime-genai": ("onnxruntime-genai", "onnx"), "OpenVINO GenAI": ("optimum-intel", "openvino")}
_QUESTIONS = (
    "Explain how a refrigerator keeps food cold.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "What should I think about before adopting a dog?",
)

Runner = tuple[Path | str, str, Path, *tuple[str, ...]]  # an interpreter, a driver, its model and its flags


def _bundle(workspace: Workspace, size: str, small_head: bool = False) -> Path:
    """1.7B is left uncalibrated, since that takes long and changes no kernel."""
    if not (folder := workspace.output(f"native-{size}{'-head4' * small_head}")).exists():
        flags = [*(DATA_FREE if size == "1.7B" else ("-p", "A8W4")), *(["--override=lm_head=int4"] * small_head)]
        workspace.export(workspace.model(size), folder.name, "-t", "native", "--context", _CONTEXT, *flags)
    return folder


def peer_runners(workspace: Workspace, size: str) -> dict[str, Runner]:
    folder = llama_cpp.export(workspace, workspace.model(size), f"llama.cpp-{size}")
    peers: dict[str, Runner] = {"llama.cpp": (llama_cpp.python(workspace), "time_llama_cpp.py", folder, str(_CONTEXT))}
    for label, (tool, engine) in _GENAI.items():
        if (size, engine) == ("granite", "onnx"):  # its builder does not know this architecture
            continue
        if not (folder := workspace.output(f"{tool}-{size}")).exists():
            exporters(workspace, size)[folder.name]()
        peers[label] = (workspace.peer_python(tool), f"time_{engine}_genai.py", folder, str(_CONTEXT))
    return peers


def beside_peers(workspace: Workspace, size: str) -> None:
    bundle, peers = _bundle(workspace, size), peer_runners(workspace, size)
    runners: dict[str, Runner] = {"`native`": (sys.executable, "time_llmc.py", bundle)}
    if "avx2" in kernel_sets()[1:]:
        runners["`native`, AVX2 kernels"] = (sys.executable, "time_llmc.py", bundle, "avx2")
    if size == "135M":
        runners["`native`, 4-bit head"] = (sys.executable, "time_llmc.py", _bundle(workspace, size, small_head=True))
    ours, runners = len(runners), runners | peers
    with ExitStack() as stack:
        drivers = [stack.enter_context(start_driver(*runner)) for runner in runners.values()]
        count = 3 * workspace.repeats if size == "135M" else workspace.repeats + 1
        # Memory's speed drifts on a shared machine, so it is measured in each round.
        timings = [(read_speeds(), timed_round(seed, *drivers)) for seed in range(count + 1)][1:]
        reads, rounds = map(np.array, zip(*timings, strict=True))
        speeds = {"prefill, tokens/s": rounds[..., 0], "decode, tokens/s": rounds[..., 1]}
        if size == "135M":
            late = [[_late_decode(driver, seed) for driver in drivers] for seed in range(workspace.repeats)]
            speeds[f"decode after {_LONG_PROMPT:,} tokens"] = np.array(late)
    rows = []
    for label, rates in speeds.items():
        medians = np.median(rates, axis=0)
        fastest = ours + int(medians[ours:].argmax())
        rows.append([label, *(f"{rate:,.1f}" for rate in medians), pages.ratios(rates[:, 0], rates[:, fastest])])
        if label == "decode, tokens/s" and size == "135M":
            lead = pages.ratios(rates[:, ours - 1], rates[:, fastest])
            rows.append(["decode with the 4-bit head", *[""] * len(runners), lead])
    if size == "1.7B":
        read = np.median(rounds[:, 0, 1]) * _model_file(bundle).stat().st_size
        for kind, bandwidth in {"best": reads.max(), "median": np.median(reads)}.items():
            label = f"weights read, over memory's {kind} of {bandwidth / 1e9:.0f} GB/s"
            rows.append([label, f"{read / bandwidth:.2f}", *[""] * len(runners)])
    rows.append(["MB", *(f"{folder_megabytes(runner[2]):,.0f}" for runner in runners.values()), ""])
    if size == "135M":
        model = workspace.model(size)
        theirs = [
            measure([x[0], DRIVERS / "score_peer.py", model, x[2], workspace.text]).result for x in peers.values()
        ]
        own = [workspace.score(runner[2].name, model) for runner in list(runners.values())[:ours]]
        rows.append(["KL", *(f"{x['kl']:.3f}" for x in [*own, *theirs]), ""])
    pages.publish(
        f"native {size}",
        pages.table([size.replace("granite", "Granite"), *runners, "over the fastest peer"], rows),
    )


def _late_decode(driver: Driver, seed: int) -> float:
    generator = random.Random(seed)
    return 63 / driver.reply([generator.randrange(100, 49_000) for _ in range(_LONG_PROMPT)], 64)[1]


def _model_file(bundle: Path) -> Path:
    return bundle / llmc.Bundle.open(bundle).manifest.targets["native"].flexible


def footprint(workspace: Workspace) -> None:
    """Memory is the C example's, for 256 tokens and 64 more. The state is counted for those alone."""
    build, rows = workspace.output("native-example"), []
    for command in (["-S", ROOT / "native" / "examples", "-B", build], ["--build", build]):
        subprocess.run(["cmake", *command], check=True, stdout=subprocess.DEVNULL)
    for size in ("135M", "1.7B"):
        bundle, onnx = _bundle(workspace, size), workspace.output(f"llmc-onnx-{size}")
        if not onnx.exists():
            exporters(workspace, size)[onnx.name]()
        states = llmc.Bundle.open(bundle).manifest.targets["native"].interface.states
        needed = _model_file(bundle).stat().st_size + sum(state.nbytes(320 - state.spare) or 0 for state in states)
        peak = measure([build / "generate", _model_file(bundle), 64, *range(1000, 1256)]).mebibytes
        loading = [sys.executable, DRIVERS / "time_loading.py"]
        runs = [[measure([*loading, x, THREADS]).result for x in (bundle, onnx)] for _ in range(workspace.repeats + 1)]
        ours, theirs = zip(*runs[1:], strict=True)
        times = (f"{np.median(seconds):.2f}" for seconds in (ours, theirs))
        rows.append([size, f"{peak:,.0f}", f"{peak * 2**20 / needed:.2f}", *times, pages.ratios(ours, theirs)])
    header = ["", "peak MiB", "over weights and state", "load and first token, s", "on ONNX Runtime, s", "ratio"]
    pages.publish("native footprint", pages.table(header, rows))


def draft_bundle(workspace: Workspace) -> None:
    session = llmc.load(_bundle(workspace, "1.7B"), threads=THREADS, draft_bundle=_bundle(workspace, "135M"))
    rows = []
    for question in _QUESTIONS:
        replies = [
            session.generate([{"role": "user", "content": question}], 64, temperature=0, draft=draft)
            for draft in (False, True) * 2
        ]
        tokens = {tuple(piece.id for piece in reply) for reply in replies}
        rates, stats = [reply.stats.decode_tokens_per_second for reply in replies], replies[1].stats
        kept = f"{stats.accepted_tokens} of {stats.drafted_tokens}"
        rows.append(
            [question, kept, pages.ratios(rates[1::2], rates[::2]), "same" if len(tokens) == 1 else "DIFFERENT"]
        )
    pages.publish("draft bundle", pages.table(["1.7B, drafted by 135M", "kept", "speed over plain", "tokens"], rows))
