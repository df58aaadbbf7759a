"""The script that starts MediaTek's runner on the device."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from llmc.compiler.ir import Program
from llmc.shapes import Shape
from llmc.targets.mediatek.files import EMBEDDING_FILE
from llmc.targets.mediatek.method import ChunkFile
from llmc.targets.mediatek.text import Wrapping

SCRIPT_FILE = "run.sh"
PROMPT_FILE = "prompt.txt"

_DEFAULT_ROPE_BASE = 10_000
_SCRIPT = """\
#!/bin/sh
# sh run.sh "MESSAGE" [FLAG...]        answers one chat message
# sh run.sh --prompt_file=FILE [FLAG...]   continues a text as it is; a relative path starts at this folder
set -e
cd "$(dirname "$0")"
case "${{1:-}}" in
--prompt_file=*) ;;
"" | --*) echo 'Usage: sh run.sh "MESSAGE" [FLAG...], or sh run.sh --prompt_file=FILE [FLAG...]' >&2; exit 2 ;;
*) printf '%s%s%s' {before} "$1" {after} > {prompt_file}; shift ;;
esac
export LD_LIBRARY_PATH="$PWD${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
chmod +x mtk_llama_executor_runner
exec ./mtk_llama_executor_runner \\
{flags}    "$@"
"""


def model_flags(program: Program, chunks: Sequence[ChunkFile], prompt: Shape) -> dict[str, object]:
    layers = program.find("attention")
    return {
        "prompt_token_batch_size": prompt.tokens,
        "cache_size": prompt.cache,
        # The mask gives positions only until the cache is full, so the runner must stop there.
        "max_token_length": prompt.cache,
        "max_response": prompt.cache,
        "hidden_size": chunks[0].stage.graph.input.size,
        "num_head": layers[0].shape[0],
        "num_layer": len(layers),
        "head_dim": layers[0].inputs[1].shape[1],
        "window_size": chunks[0].window,
        "partial_rotary_factor": 1,
        "rot_emb_base": _rope_base(program),
        **{f"{port}_type": "fp32" for port in ("input", "output", "cache", "mask", "rot_emb")},
        "token_embedding_path": EMBEDDING_FILE,
        "model_package_paths": ",".join(chunk.name for chunk in chunks),
        "tokenizer_type": "hf",
        "tokenizer_path": ".",  # given a folder, the runner reads its stop token from tokenizer_config.json
        "prompt_file": PROMPT_FILE,
    }


def write_script(folder: Path, flags: Mapping[str, object], wrapping: Wrapping) -> None:
    listed = "".join(f"    --{name}={value} \\\n" for name, value in flags.items())
    before, after = (_shell_word(text, wrapping.dates) for text in (wrapping.before, wrapping.after))
    script = _SCRIPT.format(before=before, after=after, prompt_file=PROMPT_FILE, flags=listed)
    (folder / SCRIPT_FILE).write_bytes(script.encode())
    (folder / SCRIPT_FILE).chmod(0o755)


def _shell_word(text: str, dates: Mapping[str, str]) -> str:
    """Quotes the text, with the device's own date in place of each of `dates`."""
    for date, pattern in dates.items():
        if date in text:
            today = f'"$(LC_ALL=C date +{shlex.quote(pattern)})"'
            return today.join(_shell_word(part, dates) for part in text.split(date))
    return shlex.quote(text)


def _rope_base(program: Program) -> int:
    """Returns the base that the two fastest frequencies imply. The runner needs one, though no chunk uses it."""
    node = next(iter(program.find("rope")), None)
    if node is None or min(node.weights["cos"].shape) < 2:
        return _DEFAULT_ROPE_BASE
    cos, sin = (node.weights[role].read_rows(1, 2)[0].tolist() for role in ("cos", "sin"))
    first, second = map(math.atan2, sin[:2], cos[:2])
    return round(float(f"{(first / second) ** len(cos):.4g}")) if first > second > 0 else _DEFAULT_ROPE_BASE
