"""`llmc export`. Values stay text here: the schema in llmc.inputs.options parses them, as it does a recipe's."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import click

from llmc.cli.common import json_option
from llmc.cli.target_flags import method_help, needs_installed_targets, target_flags
from llmc.inputs.target_options import Catalog
from llmc.target_names import BUILT_IN_TARGETS, DEFAULT_TARGET

_BUILT_IN = Catalog()
_INSTALLED_FLAGS = "llmc.installed_flags"
_SHAPE_FLAGS = ("--shapes", "-shapes")

# Loose, so that a mistyped shape is reported as a shape and not taken for the model.
_SHAPE_LIKE = re.compile(r"(?:[0-9]+[a-z][0-9]+[a-z]?,?)+", re.IGNORECASE)

_EXAMPLES = """\b
Examples:
  llmc export HuggingFaceTB/SmolLM2-135M-Instruct -o out -t onnx -p A8W4
  llmc export -r smollm2-135m -o out
  llmc export DIR/config.json --num_chunks 7 -shapes 256t1024c 1t1024c
"""


class _ExportCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if needs_installed_targets(args, self.get_params(ctx)):
            ctx.meta[_INSTALLED_FLAGS] = target_flags(Catalog(installed=True), self.get_params(ctx))
        return super().parse_args(ctx, _join_shapes(args))

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *ctx.meta.get(_INSTALLED_FLAGS, ())]


def _join_shapes(args: list[str]) -> list[str]:
    """Rewrites `-shapes A B` as `-shapes A,B`, because click has no option with a varying number of values."""
    joined: list[str] = []
    for arg in args:
        after_flag = len(joined) >= 2 and joined[-2] in _SHAPE_FLAGS
        after_equals = bool(joined) and joined[-1].startswith(tuple(f"{flag}=" for flag in _SHAPE_FLAGS))
        if (
            (after_flag or after_equals)
            and "--" not in joined
            and _SHAPE_LIKE.fullmatch(arg)
            and not Path(arg).is_dir()
        ):
            joined[-1] += f",{arg}"
        else:
            joined.append(arg)
    return joined


@click.command("export", cls=_ExportCommand, epilog=_EXAMPLES)
@click.argument("model", required=False)
@click.option("-r", "--recipe", metavar="FILE|NAME", help="A YAML recipe, or a shipped one's name. Flags override it.")
@click.option("--revision", metavar="REV", help="Branch, tag or commit of a hub model.")
@click.option("--trust-remote-code", is_flag=True, default=None, help="Let the checkpoint's own Python code run.")
@click.option("-o", "--output", metavar="DIR", help="The bundle's folder. [default: from the model's name]")
@click.option("--force", is_flag=True, default=None, help="Replace an existing bundle.")
@click.option(
    "-t",
    "--target",
    "targets",
    multiple=True,
    metavar="NAME",
    help=f"{', '.join(BUILT_IN_TARGETS)}, or an installed one. Repeatable. [default: {DEFAULT_TARGET}]",
)
@click.option(
    "-p", "--precision", metavar="NAME", help="A16W4 (int4), A16W8 (int8), A8W4, A8W8, FP16 or FP32. [default: A16W4]"
)
@click.option(
    "--method",
    metavar="NAME",
    help=f"rtn (no data), gptq (calibrated){method_help(_BUILT_IN)}. [default: gptq for 4 bits, else rtn]",
)
@click.option("--group-size", metavar="N|channel", help="Weights per scale. [default: what the targets run best]")
@click.option(
    "--override",
    "overrides",
    multiple=True,
    metavar="GLOB=PRECISION",
    help="Weight precision by module path, such as '*.v_proj=int8'. Repeatable.",
)
@click.option(
    "-d",
    "--calibration",
    "--dataset",
    "calibration",
    metavar="FILE|NAME",
    help="A text, JSON, CSV or Parquet file, a folder of them, a shipped set, or none. [default: general]",
)
@click.option("--calibration-tokens", metavar="N", help="Total number of tokens to calibrate on.")
@click.option("--calibration-window", metavar="N", help="Tokens in each calibration sequence.")
@click.option("--calibration-device", metavar="DEVICE", help="cpu, cuda or cuda:N. [default: cpu]")
@click.option(
    "--preformatter",
    metavar="FILE",
    help="JSON whose prompt_no_input wraps each prompt at {instruction}. [default: the chat template]",
)
@click.option("--rotate/--no-rotate", default=None, help="Fold rotations into the weights. [default: llmc decides]")
@click.option("--refine", is_flag=True, default=None, help="Spend about four times as long on gptq, for a lower KL.")
@click.option("--requantize", is_flag=True, default=None, help="Round an already quantized checkpoint again.")
@click.option(
    "--adapter", "adapters", multiple=True, metavar="NAME=DIR", help="A PEFT LoRA to choose at run time. Repeatable."
)
@click.option("--merge-adapter", multiple=True, metavar="DIR", help="A PEFT LoRA to fold in before quantization.")
@click.option(
    "--max-size", metavar="SIZE", help="Limit for one target on one chip (92MB). Spare room buys finer weights."
)
@click.option("--max-kl", metavar="NATS", help="Exit with 3 if the KL divergence from the source model is higher.")
@click.option(
    "-n", "--chunks", "--num_chunks", "chunks", metavar="N|auto", help="Number of layer chunks. [default: auto]"
)
@click.option(
    *_SHAPE_FLAGS,
    "shapes",
    multiple=True,
    metavar="NtMc...",
    help="Shapes of N tokens a step and a KV cache of M, comma- or space-separated. [default: 256t1024c,1t1024c]",
)
@click.option("--context", metavar="N", help="Context length (prompt plus reply), from which the shapes are chosen.")
@click.option(
    "--cache-precision", metavar="NAME", help="The KV cache's type: fp32, fp16 or int8. [default: the target's own]"
)
@click.option(
    "--soc", "socs", multiple=True, metavar="CHIP", help="Compile for a chip: npu4000, sm8650, ... Repeatable."
)
@click.option(
    "--pass",
    "passes",
    multiple=True,
    metavar="NAME",
    help="An extra pass: module:Class, file.py:Class or a name from `llmc passes`. Repeatable.",
)
@click.option("--max-memory", metavar="SIZE", help="Peak resident memory of llmc and its child processes (2GiB).")
@click.option("--jobs", metavar="N", help="Workers for lowering and vendor compilers. [default: what memory allows]")
@click.option("--job-timeout", metavar="TIME", help="Limit for each such job, in seconds or as 45min. [default: 1800]")
@click.option("--ray", metavar="ADDRESS", help="Run those jobs on a Ray cluster.")
@click.option("--verify/--no-verify", default=None, help="Check the result against the source model. [default: on]")
@click.option("--dry-run", is_flag=True, default=None, help="Print the plan and stop.")
@click.option("--dump-ir", metavar="DIR", help="Write the graph after each pass into this folder.")
@json_option
def command(recipe: str | None, as_json: bool, **flags: Any) -> None:
    """Compile a model into a bundle.

    MODEL is a hub id, a folder, or its config.json. A recipe may name it instead.
    """
    from llmc.inputs.options import make_options

    options = make_options(recipe, **{key: value for key, value in flags.items() if value != ()})

    from llmc.cli.export_summary import run_and_report

    run_and_report(options, as_json)


command.params += target_flags(_BUILT_IN, command.params)
