import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from llmc.errors import InputError
from llmc.runtime.windows import Window, plan_windows
from llmc.shapes import Shape

shapes = st.integers(1, 40).flatmap(lambda cache: st.builds(Shape, st.integers(1, cache), st.just(cache)))


def plan(text, start, total):
    windows = plan_windows([Shape.parse(shape) for shape in text.split(",")], start, total)
    return [(str(window.shape), window.start, window.count, window.skip) for window in windows]


@settings(max_examples=300)
@given(st.lists(shapes, min_size=1, max_size=4), st.data())
def test_windows_cover_each_token_once_and_stay_inside_their_cache(shapes, data):
    total = data.draw(st.integers(1, max(shape.cache for shape in shapes)))
    start = data.draw(st.integers(0, total - 1))
    new = []
    for window in plan_windows(shapes, start, total):
        assert window.shape in shapes
        assert 0 <= window.start <= window.shape.cache - window.shape.tokens
        assert 0 <= window.skip < window.count <= window.shape.tokens
        new += range(window.start + window.skip, window.end)
    assert new == list(range(start, total))


def test_the_smallest_shape_that_fits_takes_a_short_prompt():
    assert plan("256t1024c,32t1024c,1t1024c", 0, 20) == [("32t1024c", 0, 20, 0)]


def test_one_padded_step_beats_many_single_tokens_but_not_a_few():
    assert plan("256t1024c,1t1024c", 0, 100) == [("256t1024c", 0, 100, 0)]
    assert [shape for shape, *_ in plan("256t1024c,1t1024c", 0, 258)] == ["256t1024c", "1t1024c", "1t1024c"]


def test_a_window_whose_padding_would_pass_the_end_moves_back():
    assert plan("8t32c", 27, 30) == [("8t32c", 24, 6, 3)]


def test_decoding_moves_up_through_cache_sizes():
    assert [shape for shape, *_ in plan("1t64c,1t16c", 15, 17)] == ["1t16c", "1t64c"]


def test_padding_repeats_the_last_row():
    window = Window(Shape(4, 8), start=1, count=2)
    assert window.take([5, 6, 7, 8]).tolist() == [6, 7, 7, 7]
    assert window.take(np.eye(3)).argmax(1).tolist() == [1, 2, 2, 2]


def test_too_many_tokens_are_refused_with_the_shape_to_export():
    with pytest.raises(InputError, match=r"33 tokens.*holds 32.*--shapes 8t64c,1t64c"):
        plan("8t32c,1t32c", 0, 33)
