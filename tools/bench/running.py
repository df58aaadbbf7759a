"""Generation beside each engine's own LLM runtime. Every runtime has a process of its own, and they take turns."""

from __future__ import annotations

import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import llmc
from tools.bench import pages
from tools.bench.exporting import PEER_OF, exporters
from tools.bench.measure import environment, high_water_mark
from tools.bench.workspace import DRIVERS, ROOT, Workspace, folder_megabytes

THREADS = 2
_RUNTIME_OF = {"onnx": "onnxruntime-genai", "openvino": "OpenVINO GenAI"}


class Driver:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def reply(self, prompt: list[int] | str, new_tokens: int) -> tuple[float, float]:
        """Seconds to the first token, and for the rest."""
        time.sleep(0.3)  # the runtime before may still be spinning
        print(json.dumps([prompt, new_tokens]), file=self.process.stdin, flush=True)
        return tuple(json.loads(self.process.stdout.readline()))


@contextmanager
def start_driver(python: Path | str, script: str, folder: Path, *flags: str) -> Iterator[Driver]:
    command = [str(python), str(DRIVERS / script), str(folder), str(THREADS), *flags]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment()
    ) as child:
        yield Driver(child)


def generation_speed(workspace: Workspace, size: str) -> None:
    for name, export in exporters(workspace, size).items():
        if not workspace.output(name).exists():
            export()
    rows, bandwidth = [], max(read_speeds())
    count = 5 * workspace.repeats if size == "135M" else workspace.repeats + 2  # short rounds vary the most
    for target, peer in PEER_OF.items():
        bundle, folder = workspace.output(f"llmc-{target}-{size}"), workspace.output(f"{peer}-{size}")
        with (
            start_driver(sys.executable, "time_llmc.py", bundle) as ours,
            start_driver(workspace.peer_python(peer), f"time_{target}_genai.py", folder) as theirs,
        ):
            rounds = np.array([timed_round(seed, ours, theirs) for seed in range(count + 1)])[1:]
            memory = [high_water_mark(driver.process.pid) / 2**20 for driver in (ours, theirs)]
        runtime = _RUNTIME_OF[target]
        for index, measure in enumerate(("prefill, tokens/s", "decode, tokens/s", "first token of 20, ms")):
            a, b = rounds[:, 0, index].tolist(), rounds[:, 1, index].tolist()
            rows.append([runtime, measure, f"{np.median(a):,.1f}", f"{np.median(b):,.1f}", pages.ratios(a, b)])
        rows.append([runtime, "peak MiB", *(f"{peak:,.0f}" for peak in memory), f"{memory[0] / memory[1]:.2f}"])
        share = np.median(rounds[:, 0, 1]) * folder_megabytes(bundle / target) * 1e6 / bandwidth
        rows.append([runtime, f"decode over what {bandwidth / 1e9:.0f} GB/s allows", f"{share:.2f}", "", ""])
        rows.append([runtime, "decode with drafting over without", _drafting_gain(bundle, workspace.repeats), "", ""])
    pages.publish(f"run {size}", pages.table([f"{size}, beside", "measure", "llmc", "peer", "llmc over peer"], rows))


def timed_round(seed: int, *drivers: Driver) -> list[tuple[float, float, float]]:
    generator = random.Random(seed)
    long, short = ([generator.randrange(100, 49_000) for _ in range(count)] for count in (256, 20))
    figures = []
    for driver in drivers:
        first, rest = driver.reply(long, 64)
        figures.append((256 / first, 63 / rest, 1000 * driver.reply(short, 1)[0]))
    return figures


def _drafting_gain(bundle: Path, repeats: int) -> str:
    """On a reply that copies its prompt: a passage, and then its first words again."""
    passage = (ROOT / "llmc" / "verification" / "sample.txt").read_text()[:900]
    start = " ".join(passage.split()[:30])  # it ends inside a sentence, or a small model would change the subject
    prompt, session = f"{passage}\n\nHere is that text once more.\n\n{start}", llmc.load(bundle, threads=THREADS)

    def decode(draft: bool) -> tuple[float, list[int]]:
        reply = session.generate(prompt, 96, temperature=0, draft=draft)
        tokens = [next(reply).id]
        began = time.perf_counter()
        tokens += [piece.id for piece in reply]
        return (len(tokens) - 1) / (time.perf_counter() - began), tokens

    runs = [(decode(True), decode(False)) for _ in range(repeats + 1)][1:]
    same = all(drafted[1] == plain[1] for drafted, plain in runs)
    gain = pages.ratios([drafted[0] for drafted, _ in runs], [plain[0] for _, plain in runs])
    return f"{gain}, {'same' if same else 'different'} tokens"


def read_speeds() -> list[float]:
    """Bytes a second that the threads read together from a gigabyte, in each of a few passes."""
    parts, times = np.array_split(np.ones(2**28, np.int32), THREADS), []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(8):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - began)
    return [2**30 / seconds for seconds in times]
