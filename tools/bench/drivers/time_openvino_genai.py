"""As time_llmc.py, for OpenVINO GenAI with its default settings."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai

pipeline = openvino_genai.LLMPipeline(sys.argv[1], "CPU", INFERENCE_NUM_THREADS=int(sys.argv[2]))
for line in sys.stdin:
    prompt, count = json.loads(line)
    ids = openvino.Tensor(np.array([prompt], np.int64))
    began = time.perf_counter()
    result = pipeline.generate(ids, max_new_tokens=count, ignore_eos=True, do_sample=False)
    total, first = time.perf_counter() - began, result.perf_metrics.get_ttft().mean / 1000
    assert len(result.tokens[0]) == count
    print(json.dumps([first, total - first]), flush=True)
