"""Size and KL by method, and what calibration costs."""

from __future__ import annotations

from pathlib import Path

from tools.bench import pages
from tools.bench.exporting import PEER_OF, exporters
from tools.bench.measure import Measurement, measure
from tools.bench.workspace import DRIVERS, ROOT, Workspace

OTHER_TEXTS = ("code", "chat", "maths", "languages")
_A8W4 = ("-p", "A8W4", "--no-verify")
_TOKENS = {"135M": 12_288, "360M": 16_384, "1.7B": 8_192}  # under the default for the larger two, to bound the time


def other_text(kind: str) -> Path:
    return ROOT / "tools" / "texts" / f"{kind}.txt"


def _scored(workspace: Workspace, name: str, model: Path, *flags: object) -> list[str]:
    workspace.export(model, name, *flags)
    return workspace.figures(name, workspace.score(name, model))


def _score_peer(workspace: Workspace, peer: str, model: Path, name: str) -> list[str]:
    command = [workspace.peer_python(peer), DRIVERS / "score_peer.py", model, workspace.output(name), workspace.text]
    return workspace.figures(name, measure(command).result)


def _calibration_text(workspace: Workspace) -> Path:
    if workspace.calibration_text is None:
        raise SystemExit("This section calibrates on WikiText's validation split. Name it with --calibration-text.")
    return workspace.calibration_text


def quantized_forms(size: str) -> dict[str, tuple[object, ...]]:
    """Returns the export's flags without and with calibration, by their label."""
    return {
        "A8W4 `rtn`": (*_A8W4, "--method", "rtn"),
        f"A8W4 `gptq`, {_TOKENS[size]:,} tokens": (*_A8W4, "--calibration-tokens", _TOKENS[size]),
    }


def by_method(workspace: Workspace, size: str) -> None:
    model = workspace.model(size)
    methods = quantized_forms(size) | {"A16W8 `rtn`": ("-p", "A16W8", "--no-verify")}
    if size == "135M":
        methods["A8W4 `nncf`, on OpenVINO"] = (*_A8W4, "--method", "nncf", "-t", "openvino")
    rows = [[label, *_scored(workspace, f"scored-{size}", model, *flags)] for label, flags in methods.items()]
    pages.publish(f"accuracy {size}", pages.table([size, "MB", "KL", "top-1"], rows))


def on_openvino(workspace: Workspace) -> None:
    model, rows = workspace.model("135M"), []
    for precision in ("A16W8", "A16W4", "A8W4"):
        workspace.export(model, "openvino", "-t", "openvino", "-p", precision, "--method", "rtn", "--no-verify")
        score = workspace.score("openvino", model, "--flexible")
        rows.append([precision, f"{score['kl']:.4f}", f"{score['top1']:.0%}"])
    pages.publish("openvino", pages.table(["135M by `rtn`", "KL", "top-1"], rows))


def peers(workspace: Workspace, size: str) -> None:
    model, commands, rows = workspace.model(size), exporters(workspace, size), []
    for target, peer in PEER_OF.items():
        ours, theirs = f"llmc-{target}-{size}", f"{peer}-{size}"
        for name in (ours, theirs):
            if not workspace.output(name).exists():
                commands[name]()
        rows.append([f"llmc -t {target}", *workspace.figures(ours, workspace.score(ours, model))])
        rows.append([peer, *_score_peer(workspace, peer, model, theirs)])
    pages.publish(f"peer accuracy {size}", pages.table([f"{size}, data-free", "MB", "KL", "top-1"], rows))


def by_size(workspace: Workspace) -> None:
    model = workspace.model("135M")
    cases = {
        "`--method rtn --group-size 32`": ("--method", "rtn", "--group-size", 32),
        "`--max-size 92MB`, calibrated on WikiText": ("--max-size", "92MB", "-d", _calibration_text(workspace)),
        "`--max-size 105MB`, calibrated on `general`": ("--max-size", "105MB"),
    }
    rows = []
    for label, flags in cases.items():
        figures = _scored(workspace, "sized", model, *_A8W4, *flags)
        others = (workspace.score("sized", model, "--windows", 4, text=other_text(kind)) for kind in OTHER_TEXTS)
        rows.append([label, *figures, *(f"{found['kl']:.3f}" for found in others)])
    header = ["135M at A8W4", "MB", "KL", "top-1", *(f"KL, {kind}" for kind in OTHER_TEXTS)]
    pages.publish("sizes", pages.table(header, rows))


def calibration_cost(workspace: Workspace) -> None:
    model, text = workspace.model("135M"), _calibration_text(workspace)
    script = [workspace.peer_python("optimum-intel"), DRIVERS / "calibrate_nncf.py"]
    flags = (*_A8W4, "-d", text, "--calibration-tokens", 8192, "--calibration-window", 256)
    theirs, ours = [], []
    for _ in range(workspace.repeats):
        theirs.append(measure([*script, model, workspace.output("nncf", fresh=True), text]))
        ours.append(workspace.export(model, "calibrated", *flags, cold=True))
    tools = {
        "optimum-intel, AWQ and scale estimation": (theirs, _score_peer(workspace, "optimum-intel", model, "nncf")),
        "llmc `gptq`": (ours, workspace.figures("calibrated", workspace.score("calibrated", model))),
    }
    rows = []
    for label, (runs, figures) in tools.items():
        seconds = [run.seconds for run in runs]
        slower = "" if runs is ours else pages.ratios(seconds, [run.seconds for run in ours])
        rows.append([label, pages.spread(seconds), slower, f"{max(run.mebibytes for run in runs):,.0f}", *figures])
    header = [
        f"135M, 32 windows of 256 tokens, {len(ours)} runs",
        "seconds",
        "over llmc's",
        "peak MiB",
        "MB",
        "KL",
        "top-1",
    ]
    pages.publish("calibration", pages.table(header, rows))


def resuming(workspace: Workspace) -> None:
    """A calibrated export: whole, again, and killed part-way."""
    manifest = workspace.output("resumed") / "manifest.json"  # it holds every file's hash
    command = ("export", workspace.model("135M"), "-o", manifest.parent, "--force", "-p", "A8W4")
    command += ("--calibration-tokens", 8192)
    cache = workspace.output("cold-cache", fresh=True).name
    first = workspace.llmc(*command, cache=cache)
    whole, rerun = manifest.read_bytes(), workspace.llmc(*command, cache=cache)
    workspace.output(cache, fresh=True)
    workspace.llmc(*command, cache=cache, kill_at=0.7 * first.seconds)
    resumed = workspace.llmc(*command, cache=cache)
    runs = {
        f"from an empty cache (predicted peak: {first.result['predicted_peak_memory'] / 2**20:,.0f} MiB)": first,
        "again, unchanged": rerun,
        f"after a kill at 70% ({'the same' if manifest.read_bytes() == whole else 'DIFFERENT'} bytes)": resumed,
    }
    header = ["135M at A8W4, 8,192 tokens, verified", "seconds", "over the first", "peak MiB"]
    pages.publish("resuming", pages.table(header, [[label, *_cost(run, first)] for label, run in runs.items()]))


def _cost(run: Measurement, baseline: Measurement) -> list[str]:
    return [f"{run.seconds:.1f}", f"{run.seconds / baseline.seconds:.2f}", f"{run.mebibytes:,.0f}"]
