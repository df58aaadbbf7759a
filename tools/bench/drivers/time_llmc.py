"""Reads [prompt, new tokens] lines, and answers each with [seconds to the first token, seconds for the rest]."""

import json
import os
import sys
import time

import llmc

if "avx2" in sys.argv[3:]:
    os.environ["LLMC_NATIVE_KERNELS"] = "avx2"
session = llmc.load(sys.argv[1], threads=int(sys.argv[2]), static="static" in sys.argv[3:])
options = {"temperature": 0, "stop_ids": [], "draft": False}
if "adapter" in sys.argv[3:]:
    options["adapter"] = session.adapters[0]
for line in sys.stdin:
    prompt, count = json.loads(line)
    began = time.perf_counter()
    times = [time.perf_counter() for _ in session.generate(prompt, count, **options)]
    assert len(times) == count
    print(json.dumps([times[0] - began, times[-1] - times[0]]), flush=True)
