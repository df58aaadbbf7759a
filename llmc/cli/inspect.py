"""`llmc inspect`"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

from llmc.bundle.adapters import AdapterEntry
from llmc.bundle.manifest import StageEntry
from llmc.bundle.towers import describe_dropped, dropped_towers
from llmc.cli.common import json_option, print_json, write_text
from llmc.runtime.bundle import Bundle
from llmc.units import format_run_memory, format_size


@click.command("inspect")
@click.argument("bundle")
@click.option("--check", is_flag=True, help="Check every file's hash as well as its size.")
@click.option("--files", "list_files", is_flag=True, help="List every file.")
@json_option
def command(bundle: str, check: bool, list_files: bool, as_json: bool) -> None:
    """Show the model, precision, shapes and targets in BUNDLE."""
    opened = Bundle.open(bundle)
    # A device may hold only the target that it runs.
    present = [name for name in opened.manifest.targets if (opened.path / name).is_dir()]
    for target in present if present and not check else [None]:
        opened.check_files(hashes=check, target=target)
    if as_json:
        print_json(_as_json(opened, present))
        return
    lines = list(_describe(opened, present))
    if list_files:
        lines += ["", *(f"{format_size(entry.size):>10}  {name}" for name, entry in opened.manifest.files.items())]
    if check:
        lines += ["", f"All {len(opened.manifest.files)} files match their hashes."]
    write_text("\n".join(lines) + "\n")


def _as_json(bundle: Bundle, present: list[str]) -> dict[str, Any]:
    result = asdict(bundle.manifest)
    result["model"]["dropped_towers"] = dropped_towers(bundle.manifest.model)
    for name, target in result["targets"].items():
        target.update(size=_target_size(bundle, name), present=name in present)
        entry = bundle.manifest.targets[name]
        target["state_bytes"] = entry.state_bytes(bundle.manifest.context)
        for stage, listed in zip(entry.stages, target["stages"], strict=True):
            listed["caches"] = [asdict(slot) for slot in stage.caches]
    extras = {"path": str(bundle.path), "size": bundle.size, "context": bundle.manifest.context}
    return extras | result | {"report": bundle.report}


def _describe(bundle: Bundle, present: list[str]) -> Iterator[str]:
    manifest, model = bundle.manifest, bundle.manifest.model
    revision = f" at {model.revision[:12]}" if model.revision else ""
    version = manifest.migrated_from or manifest.format_version
    rows = {
        "Bundle": f"{bundle.path} ({format_size(bundle.size)}, format {version})",
        "Model": f"{model.name}{revision}",
        "": f"{model.model_type}, {model.parameters:,} parameters, {model.layers} layers, "
        f"width {model.hidden_size}, vocabulary {model.vocab_size:,}",
        "Precision": _describe_precision(bundle),
        "Shapes": f"{', '.join(manifest.shapes)} (prompt and reply hold {manifest.context:,} tokens together)",
        "Text": _describe_text(bundle),
        **({"Multimodal": describe_dropped(towers)} if (towers := dropped_towers(model)) else {}),
        "Built with": ", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
        "Report": ", ".join(sorted(file.name for file in bundle.path.glob("report.*"))) or "none",
    }
    yield from (f"{label:<12}{value}" for label, value in rows.items())
    yield from (f"{'Adapter':<12}{_describe_adapter(adapter)}" for adapter in manifest.adapters)
    for name, target in manifest.targets.items():
        yield ""
        yield f"Target {name} ({format_size(_target_size(bundle, name)) if name in present else 'not in this copy'})"
        yield f"  {target.computes}"
        if target.run_memory:
            yield f"  {format_run_memory(target.run_memory, target.state_bytes(manifest.context))}"
        if chips := sorted(target.compiled_for):
            yield f"  Compiled for {', '.join(chips)}"
        width = max((len(stage.name) for stage in target.stages), default=0)
        yield from (f"  {stage.name:<{width}}  {_describe_stage(stage)}" for stage in target.stages)
        for adapter, file in target.adapters.items():
            size = "the model's file" if file == target.flexible else format_size(manifest.files[file].size)
            yield f"  Adapter {adapter}: {file} ({size})"
        if target.flexible:
            yield f"  Whole model with a dynamic token count: {target.flexible}"


def _describe_adapter(adapter: AdapterEntry) -> str:
    kind = "merged into the weights" if adapter.merged else "chosen at run time"
    ranks = " to ".join(map(str, dict.fromkeys(adapter.ranks[:1] + adapter.ranks[-1:])))
    modules = ", ".join(adapter.modules)
    return f"{adapter.name}, {kind}: rank {ranks} on {adapter.matrices} matrices ({modules})"


def _describe_precision(bundle: Bundle) -> str:
    recipe, precision = bundle.manifest.recipe, bundle.manifest.precision
    keys = () if precision.startswith("FP") else ("method", "group_size")
    return ", ".join([precision, *(f"{key.replace('_', ' ')} {recipe[key]}" for key in keys if recipe.get(key))])


def _describe_text(bundle: Bundle) -> str:
    from llmc.runtime.text import CHAT_TEMPLATE_NAME, NAMED_TEMPLATES_FOLDER, Tokenizer

    if not Tokenizer.exists(bundle.path):
        return "no tokenizer: token ids only"
    has_default = (bundle.path / CHAT_TEMPLATE_NAME).is_file()
    named = sorted(file.stem for file in (bundle.path / NAMED_TEMPLATES_FOLDER).glob("*.jinja"))
    if named:
        return f"tokenizer and chat templates: {', '.join(['default'] * has_default + named)}"
    return "tokenizer and chat template" if has_default else "tokenizer, no chat template"


def _describe_stage(stage: StageEntry) -> str:
    layers = f"layers {stage.layers[0]}-{stage.layers[-1]}" if stage.layers else ""
    shapes = " ".join(f"{graph.tokens}t{graph.cache}c" if graph.cache else f"{graph.tokens}t" for graph in stage.graphs)
    return f"{layers:<14}{format_size(stage.weight_bytes):>10}  {shapes}"


def _target_size(bundle: Bundle, target: str) -> int:
    return sum(entry.size for name, entry in bundle.manifest.files.items() if name.startswith(f"{target}/"))
