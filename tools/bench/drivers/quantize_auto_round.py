"""Quantizes to 4 bits with AutoRound: MODEL OUTPUT SEQUENCES SETTINGS. The last two are JSON, in a file and inline."""

import json
import sys
from pathlib import Path

import torch
from auto_round import AutoRound

model, output, sequences, given = sys.argv[1:]
settings, windows = json.loads(given), [torch.tensor([ids]) for ids in json.loads(Path(sequences).read_text())]
layout = settings.pop("format")
tuner = AutoRound(model, dataset=windows, nsamples=len(windows), seqlen=windows[0].shape[1], bits=4, **settings)
_, saved = tuner.quantize_and_save(f"{output}-parent", format=layout)
Path(saved if isinstance(saved, str) else saved[0]).rename(output)
