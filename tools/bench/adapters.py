"""What a LoRA adapter that is chosen at run time costs, beside a bundle that was exported without one."""

from __future__ import annotations

import random
import sys
from pathlib import Path

import numpy as np

from tools.bench import pages
from tools.bench.running import Driver, start_driver
from tools.bench.workspace import Workspace

TARGETS = ("native", "onnx", "openvino")
_SIZE, _RANK = "360M", 16
_PROMPT, _REPLY = 64, 32


def speed(workspace: Workspace, target: str) -> None:
    plain, adapted = bundles(workspace, target)
    with (
        start_driver(sys.executable, "time_llmc.py", plain) as without,
        start_driver(sys.executable, "time_llmc.py", adapted) as off,
        start_driver(sys.executable, "time_llmc.py", adapted, "adapter") as on,
    ):
        rounds = np.array(
            [[_speeds(driver, seed) for driver in (without, off, on)] for seed in range(3 * workspace.repeats + 1)]
        )[1:]
    rows = []
    for index, measure in enumerate(("prefill", "decode")):
        base, *others = rounds[:, :, index].T.tolist()
        rows.append([measure, pages.spread(base), *(pages.ratios(speeds, base) for speeds in others)])
    header = [f"`{target}`", "tokens/s, exported without adapters", "times that, adapter off", "adapter on"]
    pages.publish(f"adapters {target}", pages.table(header, rows))


def _speeds(driver: Driver, seed: int) -> tuple[float, float]:
    """The context is short, because attention's time would dilute the adapter's."""
    first, rest = driver.reply(random.Random(seed).choices(range(100, 49_000), k=_PROMPT), _REPLY + 1)
    return _PROMPT / first, _REPLY / rest


def bundles(workspace: Workspace, target: str) -> list[Path]:
    """Without and with the adapter. Speed does not depend on the values, so neither is calibrated."""
    flags = ("-t", target, "-p", "A8W4", "--method", "rtn", "--no-verify")
    variants = {f"no-adapter-{target}": (), f"adapter-{target}": ("--adapter", f"random={_random_adapter(workspace)}")}
    for name, more in variants.items():
        if not workspace.output(name).exists():
            workspace.export(workspace.model(_SIZE), name, *flags, *more)
    return [workspace.output(name) for name in variants]


def _random_adapter(workspace: Workspace) -> Path:
    folder = workspace.output(f"lora-{_SIZE}")
    if not folder.exists():
        import torch
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        torch.manual_seed(0)
        config = LoraConfig(r=_RANK, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        get_peft_model(AutoModelForCausalLM.from_pretrained(workspace.model(_SIZE)), config).save_pretrained(folder)
    return folder
