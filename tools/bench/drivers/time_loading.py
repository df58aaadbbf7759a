"""Prints the seconds from opening a bundle to the first token of a 20-token prompt: FOLDER THREADS."""

import sys
import time

import llmc
import llmc.runtime.session
from llmc.runtime.engines import find_engine

bundle = llmc.Bundle.open(sys.argv[1])
find_engine(next(iter(bundle.manifest.targets.values())).engine)  # imports are left out
began = time.perf_counter()
session = llmc.load(bundle, threads=int(sys.argv[2]), check_files=False)
next(session.generate(list(range(1000, 1020)), 1, temperature=0, stop_ids=[]))
print(time.perf_counter() - began)
