"""Traced tiny models, and measures of how far two sets of logits are apart."""

import numpy as np
import torch

from llmc.compiler.calibration import Calibration
from llmc.compiler.checkpoint import open_checkpoint
from llmc.compiler.pipeline import Context, run_passes
from llmc.compiler.progress import Progress
from llmc.compiler.trace import SourceNetwork, trace
from llmc.compiler.work_cache import WorkCache
from llmc.passes.fuse import Fuse


def fused_program(folder, positions=64):
    cache = WorkCache()
    source = SourceNetwork(open_checkpoint(folder), cache.file_digest)
    return run_passes(trace(source, positions).program, [Fuse()], Context(cache=cache))


def random_ids(count, seed=0, vocabulary=300):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def calibrating_context(cache_folder, sequences=None, progress=None, **calibration):
    """With 32 random sequences of 64 tokens, unless others are given."""
    cache, progress = WorkCache(cache_folder), progress or Progress()
    data = Calibration(sequences or [random_ids(64, 100 + seed) for seed in range(32)], cache, progress, **calibration)
    return Context(cache=cache, progress=progress, load_calibration=lambda: data)


def divergence(reference, logits):
    expected, found = (torch.as_tensor(values).log_softmax(-1) for values in (reference, logits))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def bundle_files(folder):
    """Everything but the report."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.stem != "report")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
