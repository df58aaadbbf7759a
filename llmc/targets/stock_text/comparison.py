"""Warns if a stock runtime's tokenizer, chat template or sampler behaves differently from the model's own."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from llmc.bundle.folder import read_json_object
from llmc.errors import InputError
from llmc.runtime.generation_fields import HARMLESS
from llmc.runtime.text import GENERATION_CONFIG_NAME, Tokenizer, chat_template, sandbox_process
from llmc.targets.stock_text import trial

log = logging.getLogger("llmc")

_LOAD_SECONDS = 300
_GIVE_IDS = "Give it token ids, such as those of `Session.encode`."
_TEXTS = (
    "Hello, world! It's 12345.",
    "a  b\n\n\tand a tab",
    "naïve café 日本語 🙂",
    "def f(x):\n    return x",
    " one space before, and one after ",
)
_TURNS = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), _TEXTS, strict=False)]
_CHATS = (_TURNS[:1], _TURNS, [{"role": "system", "content": "Be brief."}, *_TURNS])


def applied_settings(bundle: Path, runtime: str, applied: Collection[str]) -> dict[str, Any]:
    """Returns the generation settings that a stock runtime applies, and warns of the others."""
    settings = read_json_object(bundle / GENERATION_CONFIG_NAME)
    kept = {name: value for name, value in settings.items() if name in applied or name in HARMLESS}
    if ignored := sorted(settings.keys() - kept.keys()):
        log.warning("%s will not apply %s from the model's generation config.", runtime, ", ".join(ignored))
    return kept


def warn_of_differences(
    bundle: Path, folder: Path, package: str, runtime: str, template_remedy: str | None, token_remedy: str = _GIVE_IDS
) -> None:
    """Runs samples through the runtime in `package`, and warns if its tokens or chats differ from llmc's.

    Each runtime has its own regular expressions, normalizers and Jinja. `template_remedy` is None for one that applies
    no chat template.
    """
    if not find_spec(package):
        log.warning("%s is not installed, so the tokenizer and the chat template were not tried in it.", runtime)
        return
    original = Tokenizer(bundle)
    chats = _rendered_chats(original)
    spaced = [f"a{gap}{token}{gap}b" for token in dict.fromkeys(original.special_tokens.values()) for gap in ("", " ")]
    texts = [*_TEXTS, *spaced, *(text for _, text in chats)]
    expected_ids = [original.encode(text) for text in texts]
    del original  # so that only one tokenizer is in memory
    results = _run_trial(package, folder, texts, [chat for chat, _ in chats if template_remedy])

    for text, ids, result in zip(texts, expected_ids, results, strict=False):
        if result.get("value") != ids:
            fault = f"splits {text[:80]!r} into other tokens than the model's tokenizer does, so it may answer worse"
            if "error" in result:
                fault = f"cannot run the model's tokenizer ({result['error']})"
            log.warning("%s %s. %s", runtime, fault, token_remedy)
            if "error" in result:
                return
            break
    for (_, text), result in zip(chats, results[len(texts) :], strict=False):
        if result.get("value") != text:
            cause = f" ({result['error']})" if "error" in result else ""
            message = "%s does not render this model's chat template as transformers does%s. %s"
            log.warning(message, runtime, cause, template_remedy)
            break


def _rendered_chats(tokenizer: Tokenizer) -> list[tuple[list[dict[str, str]], str]]:
    """Returns the sample chats that the template accepts, each with its text."""
    chats = []
    for chat in _CHATS if tokenizer.has_chat_template else ():
        try:
            chats.append((chat, tokenizer.render_chat(chat)))
        except chat_template.TemplateLimitError as error:
            log.warning("%s", error)
            return []
        except InputError:
            continue
    return chats


def _run_trial(package: str, folder: Path, texts: list[str], chats: list[Any]) -> list[dict[str, Any]]:
    """Returns a `value` or an `error` for each text, and then for each chat."""
    request = {
        "package": package,
        "folder": str(folder),
        "texts": texts,
        "chats": chats,
        "load_seconds": _LOAD_SECONDS,
        "template_seconds": chat_template.MAX_SECONDS,
        "template_memory": sandbox_process.MAX_MEMORY,
    }
    done = subprocess.run(
        [sys.executable, "-P", trial.__file__],
        input=json.dumps(request).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    prefix = trial.RESULT_PREFIX.encode()
    results = [json.loads(line[len(prefix) :]) for line in done.stdout.split(b"\n")[:-1] if line.startswith(prefix)]
    return results + [{"error": "it crashed, or ran too long"}] * (len(texts) + len(chats) - len(results))
