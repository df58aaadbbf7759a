import pickle
from pathlib import Path

import pydantic
import pytest
from hypothesis import given, settings, strategies as st

from llmc.errors import InputError
from llmc.inputs.options import Override, PassSpec, make_options, option_keys
from llmc.inputs.precision import Precision
from llmc.shapes import Shape


class Ready:
    def run(self, program):
        return program


def test_defaults():
    options = make_options(model="m", precision=None)
    assert (options.targets, options.precision, options.chunks) == (("onnx",), Precision.A16W4, "auto")
    assert options.shapes == (Shape(256, 1024), Shape(1, 1024))
    assert (options.calibration, options.verify, options.trust_remote_code) == ("general", True, False)
    with pytest.raises(pydantic.ValidationError):
        options.force = True


@pytest.mark.parametrize(
    ("text", "name", "weight_bits", "activation_bits"),
    [
        ("a16w4", "A16W4", 4, 16),
        ("INT4", "A16W4", 4, 16),
        ("int8", "A16W8", 8, 16),
        ("w4a8", "A8W4", 4, 8),
        (" A8W8 ", "A8W8", 8, 8),
        ("A16W16", "FP16", 16, 16),
        ("float32", "FP32", 32, 32),
    ],
)
def test_precisions(text, name, weight_bits, activation_bits):
    precision = Precision.parse(text)
    assert (precision, precision.weight_bits, precision.activation_bits) == (name, weight_bits, activation_bits)
    assert precision.quantized == (weight_bits <= 8)


@pytest.mark.parametrize(
    ("key", "given_value", "expected"),
    [
        ("model", Path("a b"), "a b"),
        ("targets", "ONNX", ("onnx",)),
        ("targets", ["onnx, my-plugin", "onnx"], ("onnx", "my-plugin")),
        ("shapes", "8T32C, 1t32c 8t32c", (Shape(8, 32), Shape(1, 32))),
        ("shapes", Shape(4, 8), (Shape(4, 8),)),
        ("socs", "SM8650", ("sm8650",)),
        ("max_memory", "2 GB", 2 * 10**9),
        ("max_memory", "2gib", 2**31),
        ("max_size", 92e6, 92_000_000),
        ("chunks", "Auto", "auto"),
        ("chunks", "07", 7),
        ("group_size", "per-channel", "channel"),
        ("group_size", -1, "channel"),
        ("calibration", "None", "none"),
        ("calibration_tokens", "16,384", 16384),
        ("calibration_device", "CUDA:1", "cuda:1"),
        ("job_timeout", "2h", 7200),
        ("job_timeout", 0.5, 0.5),
        ("max_kl", "1e-2", 0.01),
        ("verify", "No", False),
        ("output", "~/out", Path.home() / "out"),
        ("overrides", "*.v_proj=int8", {"*.v_proj": Override(8)}),
        ("overrides", {"a": {"Group-Size": 32}}, {"a": Override(4, 32)}),
        ("overrides", {"a": {"precision": "w8", "group_size": "channel"}}, {"a": Override(8, "channel")}),
        ("passes", "drop-layers", (PassSpec("drop-layers"),)),
        ("passes", {"pass": "f.py:P", "options": {"n": 1}, "after": "x"}, (PassSpec("f.py:P", {"n": 1}, None, "x"),)),
    ],
)
def test_values_as_people_write_them(key, given_value, expected):
    options = make_options(**{"model": "m", key: given_value})
    assert getattr(options, key) == expected
    assert make_options(**dict(options)) == options == pickle.loads(pickle.dumps(options))


def test_overrides_keep_their_order():
    spellings = {"z": "int8", "y": "W8", "x": 8, "w": "A16W8", "v": "fp16", "u": "FP32", "t": "4-bit"}
    overrides = make_options(model="m", overrides=spellings).overrides
    assert list(overrides) == list(spellings)
    assert [override.bits for override in overrides.values()] == [8, 8, 8, 8, 16, 32, 4]


def test_a_ready_pass_is_passed_through():
    ready = Ready()
    assert make_options(model="m", passes=[ready, "a:B"]).passes[0] is ready


@pytest.mark.parametrize(
    ("given_options", "method"),
    [({}, "gptq"), ({"precision": "int8"}, "rtn"), ({"calibration": "none"}, "rtn"), ({"method": "RTN"}, "rtn")],
)
def test_the_method_follows_precision_and_data(given_options, method):
    assert make_options(model="m", **given_options).resolved_method == method


@pytest.mark.parametrize(
    ("given_options", "message"),
    [
        ({"model": None}, "No model"),
        ({"model": " "}, "empty"),
        ({"precison": "int4"}, "Did you mean 'precision'"),
        ({"precision": "bf16"}, "not a precision"),
        ({"method": "awq"}, "rtn, gptq, nncf"),
        ({"chunks": 0}, "chunks: 0 is not valid.*'auto'"),
        ({"chunks": True}, "chunks"),
        ({"jobs": 1.5}, "whole number"),
        ({"calibration_tokens": "8.000"}, "whole number"),
        ({"max_kl": "nan"}, "from 0 up"),
        ({"max_memory": "1,5 GB"}, "not a size"),
        ({"job_timeout": 0}, "time limit"),
        ({"calibration_device": "gpu"}, "cuda:N"),
        ({"targets": []}, "Name a target"),
        ({"shapes": "64t32c"}, "no more than its cache"),
        ({"shapes": "1t99999999c"}, "over the limit"),
        ({"shapes": [f"1t{n}c" for n in range(1, 66)]}, "1 to 64"),
        ({"overrides": {"a": "int3"}}, "For 'a'.*int3"),
        ({"overrides": {"a": {"precision": "fp16", "group_size": 32}}}, "have no groups"),
        ({"overrides": {"a": {"precison": 8}}}, "Did you mean 'precision'"),
        ({"passes": [Ready]}, r"Ready\(\)"),
        ({"passes": ["file.py"]}, "file.py:name"),
        ({"passes": [{"pass": "a", "count": 1}]}, "under 'options'"),
        ({"passes": [{"pass": "a", "before": "x", "after": "y"}]}, "both"),
        ({"method": "gptq", "precision": "fp16"}, "keeps them as floats"),
        ({"method": "gptq", "calibration": "none"}, "needs calibration data"),
        ({"method": "nncf", "targets": "openvino,qnn"}, "not for qnn"),
        ({"preformatter": "p.json", "calibration": "none"}, "calibration is none"),
        ({"calibration_tokens": 64, "calibration_window": 128}, "more than calibration_tokens"),
        ({"max_kl": 0.1, "verify": False}, "--no-verify"),
        ({"delegate": "a:b"}, "-t executorch"),
    ],
)
def test_bad_and_contradictory_options(given_options, message):
    with pytest.raises(InputError, match=message):
        make_options(**{"model": "m", **given_options})


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text("019.,-=:~ tcgb\0é", max_size=6)
_KEYS = st.sampled_from(["pass", "options", "after", "precision", "group_size", 1])


@settings(max_examples=200)
@given(
    st.sampled_from(option_keys()),
    st.recursive(_SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner), max_leaves=4),
)
def test_any_value_is_taken_or_refused_as_bad_input(key, value):
    try:
        options = make_options(**{"model": "m", key: value})
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert make_options(**dict(options)) == options
