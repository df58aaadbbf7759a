from itertools import groupby

import pytest
from hypothesis import given, strategies as st

from llmc.shapes import Shape
from llmc.verification.probe import MOST_TOKENS, new_tokens, phases, plan_probe

SHAPES = st.sets(
    st.builds(lambda tokens, extra: Shape(tokens, tokens + extra), st.integers(1, 600), st.integers(0, 600)),
    min_size=1,
    max_size=5,
)


@given(SHAPES, st.none() | st.integers(1, 400))
def test_steps_are_consecutive_and_fit_their_shapes(shapes, max_tokens):
    windows = plan_probe(list(shapes), max_tokens)
    starts, ends = zip(*new_tokens(windows), strict=True)
    assert starts == (0, *ends[:-1])
    assert ends[-1] <= min(max(max_tokens or MOST_TOKENS, 2), MOST_TOKENS)
    for window in windows:
        assert 0 <= window.skip < window.count <= window.shape.tokens <= window.shape.cache - window.start
    runs = [shape for shape, _ in groupby(window.shape for window in windows)]
    assert len(runs) == len(set(runs))
    assert sum(rows.stop - rows.start for rows in phases(windows).values()) == ends[-1]


@pytest.mark.parametrize(
    ("shapes", "max_tokens"),
    [
        ("256t1024c,1t1024c", None),
        ("256t1024c,1t1024c", 8),
        ("32t32c,1t32c", None),
        ("2048t4096c,8t4096c,1t4096c", None),
        ("128t128c,1t128c,128t1024c,1t1024c", None),
        ("1t16c", None),
    ],
)
def test_every_shape_runs_and_the_widest_crosses_an_edge(shapes, max_tokens):
    shapes = [Shape.parse(text) for text in shapes.split(",")]
    used = [window.shape for window in plan_probe(shapes, max_tokens)]
    assert set(used) == set(shapes)
    assert used.count(shapes[0]) >= 2
