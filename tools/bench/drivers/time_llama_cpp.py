"""As time_llmc.py, for llama.cpp with flash attention. The token is picked in numpy, as llmc picks it."""

import json
import sys
import time

import llama_cpp
import numpy as np

threads = {"n_threads": int(sys.argv[2]), "n_threads_batch": int(sys.argv[2])}
context = int(sys.argv[3]) if sys.argv[3:] else 1024
model = llama_cpp.Llama(f"{sys.argv[1]}/model.gguf", n_ctx=context, flash_attn=True, verbose=False, **threads)
for line in sys.stdin:
    tokens, count = json.loads(line)
    model.reset()
    began, times = time.perf_counter(), []
    for _ in range(count):
        model.eval(tokens)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
        tokens = [int(logits.argmax())]
        times.append(time.perf_counter())
    print(json.dumps([times[0] - began, times[-1] - times[0]]), flush=True)
