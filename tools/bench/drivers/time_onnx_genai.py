"""As time_llmc.py, for onnxruntime-genai. Its cache is as large as llmc's, and is allocated outside the timing."""

import json
import sys
import time

import onnxruntime_genai as genai

config = genai.Config(sys.argv[1])
config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": int(sys.argv[2])}}}}))
model, context = genai.Model(config), int(sys.argv[3]) if sys.argv[3:] else 1024
for line in sys.stdin:
    prompt, count = json.loads(line)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=context, min_length=len(prompt) + count, do_sample=False)
    generator = genai.Generator(model, parameters)
    began, times = time.perf_counter(), []
    generator.append_tokens(prompt)
    for _ in range(count):
        generator.generate_next_token()
        generator.get_next_tokens()
        times.append(time.perf_counter())
    del generator
    print(json.dumps([times[0] - began, times[-1] - times[0]]), flush=True)
