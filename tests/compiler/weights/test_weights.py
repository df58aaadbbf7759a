import pickle

import pytest
import torch

from llmc.compiler.checkpoint import open_checkpoint
from llmc.compiler.weights import (
    ArrayWeight,
    ComputedWeight,
    Grid,
    HalfWeight,
    MappedWeight,
    QuantizedWeight,
    RoundedWeight,
    StoredWeight,
    TransposedWeight,
    base,
    concat_rows,
    origin,
    pack_nibbles,
    slice_rows,
)
from llmc.errors import InputError, UnsupportedError
from tests.support.checkpoint_files import write_folder

VALUES = torch.randn(11, 6, generator=torch.Generator().manual_seed(0))

VIEWS = {
    "array": (lambda weight: weight, VALUES),
    "slice": (lambda weight: slice_rows(slice_rows(weight, 2, 10), 1, 7), VALUES[3:9]),
    "stack": (lambda weight: concat_rows([slice_rows(weight, 8, 11), weight]), torch.cat([VALUES[8:], VALUES])),
    "half": (HalfWeight, VALUES.half().float()),
    "transpose": (TransposedWeight, VALUES.T),
    "map": (lambda weight: MappedWeight(torch.mul, weight, whole=[slice_rows(weight, 0, 1)]), VALUES * VALUES[0]),
    "compute": (lambda weight: ComputedWeight(torch.flipud, weight), VALUES.flipud()),
}


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(base, "TILE_ELEMENTS", 24)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_reads_the_same_whole_and_in_any_tiles(name):
    view, expected = VIEWS[name]
    weight = pickle.loads(pickle.dumps(view(ArrayWeight(VALUES))))
    assert weight.shape == expected.shape and torch.equal(weight.read(), expected)
    for rows in (1, 4):
        assert torch.equal(torch.cat([weight.read_rows(*tile) for tile in weight.tiles(rows)]), expected)


def test_keys_tell_apart_exactly_what_differs():
    def keys(values):
        return [view(ArrayWeight(values)).key for view, _ in VIEWS.values()]

    assert keys(VALUES) == keys(VALUES.clone())
    assert len({*keys(VALUES), *keys(VALUES + 1)}) == 2 * len(VIEWS)
    weight = ArrayWeight(VALUES)
    assert MappedWeight(lambda rows: rows * 2, weight).key != MappedWeight(lambda rows: rows * 3, weight).key


def test_a_slice_remembers_its_origin():
    weight = ArrayWeight(VALUES)
    assert slice_rows(weight, 0, 11) is weight
    assert origin(slice_rows(slice_rows(weight, 2, 10), 1, 7)) == (weight, 3)


def test_slices_and_stacks_keep_their_integers():
    rounded = RoundedWeight(ArrayWeight(VALUES), Grid(4, 4))
    stacked = concat_rows([slice_rows(rounded, 5, 11), slice_rows(rounded, 0, 5)])
    assert isinstance(stacked, QuantizedWeight) and stacked.nbytes == rounded.nbytes == 11 * (4 + 2 * 2)
    for part, whole in zip(stacked.read_quantized(0, 11), rounded.read_quantized(0, 11), strict=True):
        assert torch.equal(part, whole.roll(6, 0))
    with pytest.raises(ValueError, match="storage differ"):
        concat_rows([rounded, ArrayWeight(VALUES)])


def test_nibbles_put_the_even_column_low():
    integers = torch.tensor([[1, -8, 7]], dtype=torch.int8)
    assert pack_nibbles(integers).tolist() == [[0x81, 0x07]]
    assert pack_nibbles(integers, 8).tolist() == [[0x09, 0x8F]]


def test_nibbles_of_a_single_row_do_not_depend_on_its_stride():
    assert pack_nibbles(torch.ones(6, 1, dtype=torch.int8).T).tolist() == [[0x11, 0x11, 0x11]]


def test_values_beyond_half_precision_are_refused_by_name():
    with pytest.raises(UnsupportedError, match="huge holds values beyond"):
        HalfWeight(ArrayWeight(VALUES * 1e6, "huge")).read()


def test_a_stored_weight_reads_as_float32_and_is_keyed_by_its_file(tmp_path):
    tensor = open_checkpoint(write_folder(tmp_path, {"w": VALUES.bfloat16()})).tensors["w"]
    weight, other = (StoredWeight("w", (11, 6), tensor, lambda _, digest=digest: digest) for digest in "ab")
    assert torch.equal(weight.read(), VALUES.bfloat16().float())
    assert weight.key != other.key


def test_a_weight_without_a_file_has_a_size_and_no_values():
    weight = StoredWeight("w", (11, 6), None, str)
    assert (weight.nbytes, HalfWeight(weight).nbytes) == (264, 132)
    with pytest.raises(InputError, match="dry run"):
        weight.read()
