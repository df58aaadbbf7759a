"""A script that runs a stock runtime's tokenizer and chat template on samples, and prints a JSON line for each.

It is a separate process, because a template can crash or hang the runtime's native code.
"""

import faulthandler
import json
import os
import sys
from collections.abc import Callable
from typing import Any

RESULT_PREFIX = "llmc result: "

Tools = tuple[Callable[[str], list[int]], Callable[[list[dict[str, str]]], str]]


def _onnx_genai(folder: str) -> Tools:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai

    tokenizer = onnxruntime_genai.Tokenizer(folder)
    return (
        lambda text: tokenizer.encode(text).tolist(),
        lambda chat: tokenizer.apply_chat_template(json.dumps(chat), add_generation_prompt=True),
    )


def _openvino_genai(folder: str) -> Tools:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino_genai

    tokenizer = openvino_genai.Tokenizer(folder)
    return (
        lambda text: tokenizer.encode(text).input_ids.data[0].tolist(),
        lambda chat: tokenizer.apply_chat_template(chat, True),
    )


def _executorch(folder: str) -> Tools:
    """Loads the stock runner's tokenizer, which has no chat templates. Asking for BOS applies the post-processor."""
    from pytorch_tokenizers.pytorch_tokenizers_cpp import HFTokenizer

    tokenizer = HFTokenizer()
    tokenizer.load(f"{folder}/tokenizer.json")
    return lambda text: tokenizer.encode(text, 1, 0), lambda _chat: ""


def _report(value: Any) -> None:
    print(f"\n{RESULT_PREFIX}{json.dumps(value)}", flush=True)


def _try(function: Callable[[Any], Any], sample: Any) -> None:
    try:
        _report({"value": function(sample)})
    except Exception as error:  # the bindings raise several kinds
        _report({"error": " ".join(str(error).split())[:200]})


def _main(request: dict[str, Any]) -> None:
    from llmc.runtime.text.sandbox import limit_memory

    faulthandler.dump_traceback_later(request["load_seconds"], exit=True)
    try:
        encode, render = {
            "onnxruntime_genai": _onnx_genai,
            "openvino_genai": _openvino_genai,
            "pytorch_tokenizers": _executorch,
        }[request["package"]](request["folder"])
    except Exception as error:
        _report({"error": " ".join(str(error).split())[:200]})
        return
    for text in request["texts"]:
        _try(encode, text)
    faulthandler.dump_traceback_later(request["template_seconds"], exit=True)
    limit_memory(request["template_memory"])
    for chat in request["chats"]:
        _try(render, chat)


if __name__ == "__main__":
    _main(json.load(sys.stdin))
