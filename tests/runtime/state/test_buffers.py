"""Each kind of state against a plain list of what was written."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from llmc.bundle.state import State
from llmc.runtime.arrays import Port
from llmc.runtime.state.buffers import make_buffer
from llmc.runtime.state.checkpoints import MOST_CHECKPOINTS, Checkpoints

CONTEXT, WINDOW, STEP = 60, 5, 7
KINDS = {
    "append": (State("s", "append", 0, [2, 1], "float32", WINDOW), False),
    "ring": (State("s", "ring", 0, [2, 1], "float32", WINDOW, capacity=6), False),
    "transposed": (State("s", "append", 0, [2, 1], "float32", WINDOW, transposed=True), False),
    "transposed ring": (State("s", "ring", 0, [2, 1], "float32", WINDOW, capacity=6, transposed=True), False),
    "shifting": (State("s", "ring", 0, [2, 1], "float32", WINDOW, capacity=6 + STEP, spare=STEP), True),
}
steps = st.tuples(st.sampled_from([0, 0, 0, 1, 2, 9]), st.integers(1, STEP), st.sampled_from([4, 10, CONTEXT]))


def rows(values):
    return np.broadcast_to(np.array(values, np.float32)[:, None], (1, 2, len(values), 1))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150)
@given(st.lists(steps, min_size=5, max_size=30))
def test_a_step_sees_exactly_its_window_whatever_came_before(kind, steps):
    state, in_place = KINDS[kind]
    buffer, text, serial = make_buffer(state, CONTEXT, in_place), [], 0
    for back, count, cache in steps:
        start = min(max(len(text) - back, 0), CONTEXT - count)
        start = start if buffer.can_resume(start) else 0
        end = start + count
        array = buffer.array(Port(state.tensor_shape(cache if end <= cache else CONTEXT), np.dtype(np.float32)))
        new = list(range(serial + 1, serial + 1 + count))
        text, serial = text[:start] + new, serial + count
        for _ in range(2):  # once by each stage that shares the state
            buffer.prepare(array, start, end)
        if in_place:
            slot = buffer.slot(start)
            array[:, :, slot : slot + count] = rows(new)
            seen = [array[0, 1, max(slot + row - WINDOW + 1, 0) : slot + row + 1, 0] for row in range(count)]
        else:
            order = (0, 1, 3, 2) if state.transposed else (0, 1, 2, 3)
            array = array.transpose(order)
            mask = np.empty((count, array.shape[2] + count), np.uint8)
            buffer.fill_mask(mask, start)
            seen = [np.sort(np.concatenate([array[0, 1, :, 0], new])[row == 1]) for row in mask]
            buffer.store(rows(new).transpose(order), start, end)
        assert [row.tolist() for row in seen] == [
            text[max(last - WINDOW + 1, 0) : last + 1] for last in range(start, end)
        ]
        assert set(array.ravel().tolist()) <= {0, *text}  # nothing forgotten is left behind
        assert buffer.can_resume(end - 1)


def test_a_recurrent_state_goes_back_only_through_a_snapshot():
    buffer = make_buffer(State("s", "recurrent", 0, [3], "float32"), CONTEXT, in_place=False)
    array, checkpoints = buffer.array(Port((1, 3), np.dtype(np.float32))), Checkpoints()
    for start, end in ((0, 4), (4, 9)):
        buffer.prepare(array, start, end)
        assert not buffer.can_resume(end)
        buffer.store(array + end, start, end)
        checkpoints.take(end, {"s": buffer})
    assert [position for position in range(10) if buffer.can_resume(position)] == [0, 9]
    checkpoints.drop_after(8)
    assert checkpoints.restore_last({"s": buffer}) == 4
    assert (array.tolist(), buffer.can_resume(4)) == ([[4, 4, 4]], True)
    buffer.prepare(array, 0, 1)
    assert not array.any()


def test_a_long_prefix_keeps_its_checkpoint_while_short_turns_come_and_go():
    buffer = make_buffer(State("s", "recurrent", 0, [1], "float32"), CONTEXT, in_place=False)
    buffer.array(Port((1, 1), np.dtype(np.float32)))
    checkpoints = Checkpoints()
    for position in (3, 1000, 1020, 1050, 1060, 1090):
        checkpoints.take(position, {"s": buffer})
    assert len(checkpoints.by_position) == MOST_CHECKPOINTS
    assert {1000, 1090} <= checkpoints.by_position.keys()
