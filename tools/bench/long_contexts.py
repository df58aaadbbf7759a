"""What long contexts cost, and what a narrower KV cache loses."""

from __future__ import annotations

import random
import statistics
import sys
from contextlib import ExitStack

import llmc
from llmc.runtime.text import Tokenizer
from tools.bench import pages
from tools.bench.running import start_driver
from tools.bench.workspace import Workspace

_LONG, _SHORT = 32_768, 1024
_PROMPT_TOKENS, _REPLY_TOKENS = 32, 32
_FACTS = {"blue door": "48213", "cellar": "77052", "garden gate": "90641"}
_RUN_CONTEXT = 2000
_HAYSTACK_TOKENS = 6000


def ladder(workspace: Workspace) -> None:
    """A short chat on static graphs, in a long context with and without the ladder."""
    choices = {
        f"`--context {_SHORT}`": ("--context", _SHORT),
        f"`--context {_LONG}`": ("--context", _LONG),
        f"`--shapes 256t{_LONG}c,1t{_LONG}c`": ("--shapes", f"256t{_LONG}c,1t{_LONG}c"),
    }
    model, names = workspace.random_model("llama-3.2-1b", 2), [f"ladder-{number}" for number in range(len(choices))]
    for name, flags in zip(names, choices.values(), strict=True):
        workspace.export(model, name, "-t", "openvino", "-p", "A8W4", "--method", "rtn", "--no-verify", *flags)
    with ExitStack() as stack:
        drivers = [
            stack.enter_context(start_driver(sys.executable, "time_llmc.py", workspace.output(name), "static"))
            for name in names
        ]
        prompts = [random.Random(seed).sample(range(100, 300), _PROMPT_TOKENS) for seed in range(3 * workspace.repeats)]
        rounds = [[sum(driver.reply(prompt, _REPLY_TOKENS)) for driver in drivers] for prompt in prompts][1:]
    times = list(zip(*rounds, strict=True))
    rows = [
        [label, f"{statistics.median(own):.2f}", pages.ratios(own, times[0])]
        for label, own in zip(choices, times, strict=True)
    ]
    pages.publish("ladder", pages.table(["shapes", "seconds", f"against {_SHORT}"], rows))


def state_sizes(workspace: Workspace) -> None:
    model, rows = workspace.random_model("gemma-3-1b", 26, weights=False), []
    config = llmc.export(model, targets="onnx-genai", method="rtn", context=_LONG, dry_run=True)
    dense = config.targets[0].state_bytes
    for target, precision in (("onnx-genai", "fp32"), ("onnx", "fp32"), ("openvino", "fp32"), ("onnx", "int8")):
        options = {"targets": target, "method": "rtn", "context": _LONG, "cache_precision": precision}
        size = llmc.export(model, dry_run=True, **options).targets[0].state_bytes
        rows.append([f"`{target}`", f"`{precision}`", f"{size / 2**20:,.0f}", f"{size / dense:.0%}"])
    pages.publish("state-sizes", pages.table(["target", "cache", "state, MiB", "of a dense float32 one"], rows))


def cache_precision(workspace: Workspace) -> None:
    model, rows = workspace.model("135M"), []
    for precision in ("fp32", "fp16", "int8"):
        flags = ("-t", "onnx", "-t", "openvino", "-p", "A16W8", "--cache-precision", precision, "--no-verify")
        workspace.export(model, "cache-precision", *flags)
        ways = (("-t", "onnx", "--flexible"), ("-t", "openvino"), ("-t", "openvino", "--flexible"))
        rows.append(
            [f"`{precision}`", *(f"{workspace.score('cache-precision', model, *way)['kl']:.4f}" for way in ways)]
        )
    header = ["cache", "`onnx`", "`openvino`, static", "`openvino`, flexible"]
    pages.publish("cache-precision", pages.table(header, rows))


def recall(workspace: Workspace) -> None:
    """Three facts at the start of a long text, each asked for at its end."""
    import torch
    from transformers import AutoModelForCausalLM

    model = workspace.model("360M")
    workspace.export(model, "recall", "-p", "A16W8", "--cache-precision", "int8", "--context", 8192, "--no-verify")
    session = llmc.load(workspace.output("recall"))
    tokenizer = session.tokenizer
    filler = tokenizer.decode(tokenizer.encode(workspace.text.read_text()[:60_000])[:_HAYSTACK_TOKENS])
    facts = " ".join(f"The code for the {thing} is {code}." for thing, code in _FACTS.items())
    prompts = [
        session.encode([{"role": "user", "content": f"{facts}\n\n{filler}\n\nWhat is the code for the {thing}?"}])
        for thing in _FACTS
    ]
    replies = {"llmc": ["".join(piece.text for piece in session.generate(ids, 20, temperature=0)) for ids in prompts]}
    session.close()
    source, cache = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), None
    shared = min(
        next(place for place, pair in enumerate(zip(prompts[0], ids, strict=False)) if len(set(pair)) > 1)
        for ids in prompts[1:]
    )
    replies["transformers"] = []
    for ids in prompts:
        result = source.generate(
            torch.tensor([ids]), cache=cache, max_new_tokens=20, do_sample=False, return_dict_in_generate=True
        )
        replies["transformers"].append(tokenizer.decode(result.sequences[0, len(ids) :].tolist()))
        cache = result.cache
        cache.crop(shared - cache.get_seq_length())
    print(replies, flush=True)
    labels = {"transformers": "transformers, float32", "llmc": "`onnx`, A16W8, `int8` cache"}
    found = {
        name: sum(code in text for code, text in zip(_FACTS.values(), replies[name], strict=True)) for name in labels
    }
    header = [f"{len(prompts[0]):,} tokens", f"facts found, of {len(_FACTS)}"]
    pages.publish("recall", pages.table(header, [[label, found[name]] for name, label in labels.items()]))


def run_memory(workspace: Workspace) -> None:
    """The peak of `llmc run` on a prompt that nearly fills the cache, beside the plan's figure."""
    model, rows, prompt = workspace.model("135M"), [], workspace.output("prompt.txt")
    for target in ("onnx", "openvino", "executorch"):
        flags = ("-t", target, "-p", "A8W4", "--method", "rtn", "--context", _RUN_CONTEXT, "--no-verify")
        workspace.export(model, f"run-{target}", *flags)
        folder = workspace.output(f"run-{target}")
        tokenizer = Tokenizer(folder)
        prompt.write_text(tokenizer.decode(tokenizer.encode(workspace.text.read_text()[:20_000])[: _RUN_CONTEXT - 100]))
        peak = workspace.llmc("run", folder, "--prompt-file", prompt, "--max-new-tokens", 16).mebibytes
        (planned,) = workspace.report(f"run-{target}")["targets"]
        state, total = planned["state_bytes"] / 2**20, planned["run_memory"] / 2**20
        rows.append([f"`{target}`", f"{state:,.0f}", f"{total:,.0f}", f"{peak:,.0f}"])
    pages.publish("run-memory", pages.table(["target", "state, MiB", "planned MiB", "measured MiB"], rows))
