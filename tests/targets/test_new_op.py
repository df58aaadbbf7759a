"""An op that is one new file and one tracer rule runs on every target, with no other edit."""

import re
import sys
from functools import partial
from pathlib import Path

import pytest
from torch.nn import functional
from transformers.models.llama import modeling_llama

from llmc.compiler.ir import OPS, ops
from llmc.compiler.trace import arithmetic, dispatch
from tests.support.models import tiny_model
from tests.support.op_suite import SETUPS, failures, op
from tests.support.tracing import assert_runs_as_transformers, export_fp32

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


@pytest.fixture
def hardswish(tmp_path, monkeypatch):
    """Puts the example file of docs/architecture.md among the ops' modules, and adds its tracer rule."""
    source = re.search(r"```python\n(# llmc/compiler/ir/ops/hardswish.py\n.*?)```", PAGE.read_text(), re.S)[1]
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops" / "hardswish.py").write_text(source)
    monkeypatch.setattr(ops, "__path__", [*ops.__path__, str(tmp_path / "ops")])
    ops.import_families()
    monkeypatch.setitem(dispatch.RULES, "hardswish", partial(arithmetic.unary, "hardswish"))
    yield
    del OPS["hardswish"], sys.modules[f"{ops.__name__}.hardswish"]


@pytest.mark.usefixtures("hardswish")
@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_it_passes_the_op_suite(setup, tmp_path):
    assert failures(tmp_path, setup, lambda x: {"hardswish": op("hardswish", op("mul", x, 2.0))}) == {}


@pytest.mark.usefixtures("hardswish")
@pytest.mark.parametrize(
    "target",
    [
        "onnx",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("openvino", "onnx-genai", "openvino-genai", "executorch")
        ),
    ],
)
def test_a_model_that_uses_it_exports_and_matches_transformers(target, tmp_path, monkeypatch):
    def forward(mlp, x):
        return mlp.down_proj(functional.hardswish(mlp.up_proj(x)))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    model = tiny_model(tmp_path / "model")
    bundle = export_fp32(model, targets=[target], dump_ir=tmp_path / "ir")
    traced, *_, last = (file.read_text() for file in sorted((tmp_path / "ir").iterdir()))
    assert "hardswish(" in traced and "hardswish(" not in last
    assert_runs_as_transformers(bundle, model, target)
