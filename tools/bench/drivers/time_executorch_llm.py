"""As time_llmc.py, for ExecuTorch's `TextLLMRunner`, whose prompts are text."""

import json
import os
import sys
import time

from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from executorch.extension.pybindings import portable_lib
from executorch.kernels import quantized  # noqa: F401

# The runner prints each reply, and logs each call.
results = os.fdopen(os.dup(1), "w")
for stream in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

portable_lib._unsafe_reset_threadpool(int(sys.argv[2]))
runner = TextLLMRunner(f"{sys.argv[1]}/model.pte", sys.argv[3])
times: list[float] = []
for line in sys.stdin:
    prompt, count = json.loads(line)
    config = GenerationConfig(echo=False, max_new_tokens=count, temperature=0)
    runner.reset()
    times.clear()
    began = time.perf_counter()
    runner.generate(prompt, config, lambda _piece: times.append(time.perf_counter()))
    # It cannot be told to ignore a stop token, so a shorter reply is scaled to the length that was asked for.
    rest = (times[-1] - times[0]) / (len(times) - 1) * (count - 1)
    print(json.dumps([times[0] - began, rest]), file=results, flush=True)
