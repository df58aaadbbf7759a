"""A pass or an option that changes nothing says so."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

import llmc
from tests.support.models import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def warnings(model, tmp_path, caplog):
    def export(model=model, **options):
        llmc.export(model, output=tmp_path / "out", **{"method": "rtn", "shapes": "4t16c", "verify": False} | options)
        return [message for message in caplog.messages if "changed nothing" in message or " changes " in message]

    return export


@dataclass(frozen=True)
class Mine(llmc.Pass):
    edit: Callable
    module: str = "o_proj"

    def rewrite(self, node):
        return self.edit(node) if node.matches("linear", self.module) else None


def mapped(function):
    return lambda node: node.with_weights(weight=llmc.MappedWeight(function, node.weight))


class OnlyInEarnest(llmc.Pass):
    def run(self, program, context):
        return program if context.planning else Mine(mapped(lambda rows: -rows)).run(program, context)


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (Mine(mapped(lambda rows: -rows), "o_prj"), {}),
        (Mine(mapped(lambda rows: -rows), "o_prj"), {"dry_run": True, "max_size": "1MB"}),
        (Mine(lambda node: node.replace()), {}),
        (Mine(mapped(lambda rows: rows.clamp(-99, 99))), {}),
        ({"pass": Mine(lambda node: None), "after": "chunk"}, {"targets": ["onnx", "onnx-genai"]}),
    ],
)
def test_a_pass_that_changes_nothing_is_named_once(warnings, step, options):
    (warning,) = warnings(passes=[step], **options)
    assert warning.startswith("Pass mine changed nothing")


def test_passes_that_change_something_are_not_named(warnings):
    passes = [
        OnlyInEarnest(),
        Mine(lambda node: node.beside("neg", node)),
        Mine(lambda node: node.with_weights(weight=llmc.HalfWeight(node.weight))),
    ]
    assert warnings(passes=passes) == []


def quantized(module):
    return Mine(lambda node: node.with_weights(weight=llmc.RoundedWeight(node.weight, llmc.Grid(4, 32))), module)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"overrides": {"o_proj": "int8", "self_attn.*": "int4"}}, "Override 'o_proj'"),
        ({"overrides": {"o_proj": "int8"}, "passes": [quantized("o_proj")]}, "Override 'o_proj'"),
        ({"overrides": {"layers.*": "int8"}, "group_size": 32}, "--group-size"),
        ({"method": "gptq", "rotate": False, "passes": [quantized("layers.*")]}, "--method gptq"),
        ({"rotate": True, "passes": [quantized("layers.*")]}, "--rotate"),
        ({"calibration_tokens": 2048}, "--calibration-tokens"),
        ({"share_weights": False}, "--no-share-weights"),
        ({"job_timeout": 60}, "--job-timeout"),
        ({"targets": "openvino-genai", "chunks": 2}, "--chunks"),
    ],
)
def test_an_option_that_changes_nothing_is_named(warnings, options, named):
    (warning,) = warnings(dry_run=True, **options)
    assert warning.startswith(f"{named} changes nothing: ")


def test_rotate_says_when_layer_norms_stop_it(warnings, tmp_path):
    (warning,) = warnings(tiny_model(tmp_path / "gpt2", "gpt2"), rotate=True, dry_run=True)
    assert warning.startswith("--rotate changes")


def test_options_that_apply_are_not_named(warnings):
    options = {"rotate": True, "group_size": 32, "overrides": {"o_proj": "int8"}, "chunks": 2}
    assert warnings(method="gptq", calibration_tokens=2048, dry_run=True, **options) == []
