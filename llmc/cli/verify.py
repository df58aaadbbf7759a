"""`llmc verify`"""

from __future__ import annotations

from typing import Any

import click

from llmc.cli.common import json_option, print_json, write_text
from llmc.runtime.bundle import Bundle
from llmc.units import format_size


@click.command("verify")
@click.argument("bundle")
@click.option("--model", metavar="MODEL", help="The source's folder or hub id.  [default: the one it was made from]")
@click.option(
    "--adapter",
    "adapters",
    multiple=True,
    metavar="NAME[=DIR]",
    callback=lambda context, parameter, given: given or None,
    help="An adapter to measure besides the base model, and its source's folder. Repeatable.  [default: all]",
)
@click.option("--merge-adapter", metavar="DIR", help="The merged adapter's folder.  [default: the exported one]")
@click.option("--text", metavar="FILE", help="The text to measure on.  [default: a shipped sample of 1,024 tokens]")
@click.option(
    "--windows", type=click.IntRange(1), metavar="N", help="Windows from the start of the text.  [default: 8]"
)
@click.option(
    "--window", type=click.IntRange(2), metavar="N", help="Tokens in each.  [default: 512, or the cache size]"
)
@click.option("--max-kl", type=float, metavar="X", help="Exit with 3 if the KL is higher.")
@click.option("--files-only", is_flag=True, help="Check the files' hashes, and run no model.")
@click.option("--self-test", is_flag=True, help="Replay the bundle's own probe, with no torch and no source model.")
@click.option("-t", "--target", metavar="NAME", help="One of the bundle's targets.  [default: its first]")
@click.option("--device", type=click.Choice(["cpu", "gpu", "npu"], case_sensitive=False), help="[default: cpu]")
@click.option("--offload", type=click.IntRange(0), metavar="N", help="Put only the first N chunks on the device.")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="CPU threads.  [default: the engine's choice]")
@click.option("--flexible/--static", help="Run the graph with a dynamic token count.  [default: static]")
@click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the source model.")
@json_option
def command(
    bundle: str, max_kl: float | None, files_only: bool, self_test: bool, as_json: bool, **options: Any
) -> None:
    """Check BUNDLE's files, and compare it on its real engine with the source model in float32.

    Prints the KL divergence, top-1 agreement, both perplexities, and the chunk where most error enters.
    """
    from llmc.verification.api import check_limit, refuse_beside_self_test, verify
    from llmc.verification.gates import check_kl, within

    if self_test:
        from llmc.cli.self_test import run_self_test

        placement = {key: options.pop(key) for key in ("target", "device", "offload", "threads")}
        refuse_beside_self_test(adapter=options.pop("adapters"))
        refuse_beside_self_test(max_kl=max_kl, files_only=files_only, **options)
        run_self_test(bundle, as_json, placement)
        return
    check_limit(max_kl, files_only)
    result: dict[str, Any]
    if files_only:
        result = verify(bundle, files_only=True, **options) | {"passed": True}
    else:
        from llmc.cli.imports import lean_imports
        from llmc.cli.progress import progress_display

        Bundle.open(bundle)  # report a wrong path before the slow imports
        with lean_imports(options["trust_remote_code"]):
            progress = progress_display()
        result = verify(bundle, progress=progress, **options)
        result |= {"max_kl": max_kl, "passed": within(result, max_kl)}
    if as_json:
        print_json(result)
    else:
        write_text("".join(f"{label:<13}{value}\n" for label, value in _rows(result)))
    if not files_only:
        check_kl(result["target"], result, max_kl)


def _rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("Files", f"{result['files']} match the manifest ({format_size(result['bytes'])})")]
    if "kl" not in result:
        return rows
    changed = f", changed on purpose by {', '.join(result['changed_by'])}" if result["changed_by"] else ""
    limit = "" if result["max_kl"] is None else f" (limit {result['max_kl']:g})"
    rows += [
        ("Source", result["model"] + changed),
        ("Target", f"{result['target']}, {result['graphs']} graphs, on the {result['device']}: {result['engine']}"),
        ("Text", f"{result['text'] or 'the shipped sample'}, {result['windows']} x {result['window']} tokens"),
        ("KL", f"{result['kl']:.4g}{limit}"),
        ("Top-1", f"{result['top1']:.1%}"),
        ("Perplexity", f"{result['perplexity']:.2f} (source: {result['reference_perplexity']:.2f})"),
    ]
    for number, chunk in enumerate(result["chunks"]):
        layers = "-".join(map(str, dict.fromkeys(chunk["layers"][:1] + chunk["layers"][-1:])))
        mark = "  <- most enters here" if chunk["name"] == result["error_enters"] and len(result["chunks"]) > 1 else ""
        rows.append(
            ("" if number else "Error after", f"{chunk['name']:<9}layers {layers:<7}{chunk['error']:8.2%}{mark}")
        )
    for name, found in result["adapters"].items():
        perplexity = f"perplexity {found['perplexity']:.2f} (source: {found['reference_perplexity']:.2f})"
        rows.append(("Adapter", f"{name}: KL {found['kl']:.4g}, top-1 {found['top1']:.1%}, {perplexity}"))
    return rows
