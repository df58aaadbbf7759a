import numpy as np
import pytest

from llmc.runtime.arrays import aligned_zeros
from llmc.runtime.bundle import Bundle
from llmc.runtime.engines import open_engine
from llmc.runtime.engines.base import Port
from llmc.runtime.stages import StageRunner
from llmc.runtime.windows import plan_windows
from tests.support.models import reference_logits
from tests.support.runtime_bundles import TARGETS, random_ids


@pytest.fixture(params=TARGETS)
def engine(request, llama):
    return open_engine(Bundle.open(llama.path), request.param, 1)


def run_sequence(runner, rows):
    windows = plan_windows(runner.engine.manifest.static_shapes, 0, len(rows))
    return np.concatenate([runner.run(window.take(rows), window)[window.skip : window.count] for window in windows])


def test_one_stage_at_a_time_over_many_sequences(llama, engine):
    texts = [random_ids(length, seed=length) for length in (31, 3, 17)]
    states = texts
    for stage in engine.target.stages:
        runner = StageRunner(engine, stage, "cpu")
        states = [runner.run(rows) if stage.role == "head" else run_sequence(runner, rows) for rows in states]
        runner.close()
    for ids, logits in zip(texts, states, strict=True):
        np.testing.assert_allclose(logits, reference_logits(llama.source, ids), atol=2e-4)


def test_nan_left_in_the_cache_never_reaches_a_later_sequence(engine):
    runner = StageRunner(engine, engine.target.stages[1], "cpu")
    rows = np.random.default_rng(0).normal(size=(11, 64)).astype(np.float32)
    clean = run_sequence(runner, rows)
    assert np.isnan(run_sequence(runner, np.full((32, 64), np.nan, np.float32))).all()
    np.testing.assert_array_equal(run_sequence(runner, rows), clean)
    assert np.isfinite(clean).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
def test_buffers_are_zeroed_and_aligned(dtype):
    array = aligned_zeros(Port((1, 3, 5, 7), np.dtype(dtype)))
    assert (array.shape, array.dtype, array.ctypes.data % 64, array.any()) == ((1, 3, 5, 7), dtype, 0, False)
