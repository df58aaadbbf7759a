"""A cache key follows all that the cached work can depend on."""

import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import llmc

HEAD = """
import collections, dataclasses, enum, functools, logging, operator, os, pathlib, re, sys, threading, types
import numpy as np, torch, llmc
"""

# Each defines `f`, which reads the value X. X is given from outside, so the source stays the same.
READERS = {
    "dict": "S = {'a': {'b': X}}\nf = lambda x: x * S['a']['b']",
    "list": "S = [[X]]\nf = lambda x: x * S[0][0]",
    "set": "S = {X, 'a'}\nf = lambda x: x * (2 in S)",
    "array": "S = np.zeros(5000); S[2500] = X\nf = lambda x: x * S.sum()",
    "object array": "S = np.array([[X], None], object)\nf = lambda x: x * S[0][0]",
    "large integers": "S = torch.tensor([2**60 + X])\nf = lambda x: x * (S % 2)",
    "namespace": "S = types.SimpleNamespace(a=X)\nf = lambda x: x * S.a",
    "slots": "class C:\n __slots__ = ('a',)\nS = C(); S.a = X\nf = lambda x: x * S.a",
    "hidden state": "class C:\n def __getstate__(self): return {}\nS = C(); S.a = X\nf = lambda x: x * S.a",
    "own key": "class C:\n key = property(lambda self: 'k')\nS = C(); S.a = X\nf = lambda x: x * S.a",
    "class attribute": "class B:\n a = [X]\nclass C(B): pass\nf = lambda x: x * C.a[0]",
    "dataclass": "@dataclasses.dataclass\nclass C:\n a: int = 1\nS = C(); S.b = X\nf = lambda x: x * S.b",
    "enum": "S = enum.Enum('S', {'A': X})\nf = lambda x: x * S.A.value",
    "deque": "S = collections.deque([X])\nf = lambda x: x * S[0]",
    "default factory": "T = [X]\nS = collections.defaultdict(lambda: T[0])\nf = lambda x: x * S['a']",
    "generator state": "S = np.random.default_rng(X)\nf = lambda x: x * S.random()",
    "pattern": "S = re.compile('a' * X)\nf = lambda x: x * len(S.pattern)",
    "helper": "S = {'a': X}\ndef g(): return S['a']\ndef h(): return g()\nf = lambda x: x * h()",
    "nested function": "S = [X]\ndef f(x):\n def g(): return [S[0] for _ in 'a'][0]\n return x * g()",
    "helper's closure": "def make(a): return lambda: a[0]\ng = make([X])\nf = lambda x: x * g()",
    "helper's default": "def g(*, a=[X]): return a[0]\nf = lambda x: x * g()",
    "function attribute": "def f(x): return x * f.a\nf.a = X",
    "memoized helper": "S = [X]\n@functools.cache\ndef g(): return S[0]\nf = lambda x: x * g()",
    "decorated": "S = [X]\n@torch.no_grad()\ndef f(x): return x * S[0]",
    "method": "S = [X]\nclass C:\n a = property(lambda self: S[0])\n def m(self, x): return x * self.a\nf = C().m",
    "callable": "S = [X]\nclass C:\n def __call__(self, x): return x * S[0]\nf = C()",
    "torch module": "f = torch.nn.Linear(2, 2, bias=False); f.weight.data.fill_(X)",
    "module attribute": "import settings\nsettings.a = {'b': X}\nf = lambda x: x * settings.a['b']",
    "inner import": "sys.modules['settings'].a = X\ndef f(x):\n from settings import a\n return x * a",
    "library attribute": "operator.test_value = [X]\nf = lambda x: x * operator.test_value[0]",
    "globals": "S = X\nf = lambda x: x * globals()['S']",
    "environment": "os.environ['TEST_VALUE'] = str(X)\nf = lambda x: x * int(os.getenv('TEST_VALUE'))",
    "cycle": "S = {'a': X}; S['s'] = S\nf = lambda x: x * S['a']",
    "beside a logger": "S = [X, logging.getLogger('a'), threading.Lock()]\nf = lambda x: print(S, file=sys.stderr)",
}


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setenv("TEST_VALUE", "")
    monkeypatch.setattr("operator.test_value", None, raising=False)

    def key(source, value=None):
        for name in ("settings", "mine"):
            monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        names = vars(sys.modules["mine"])
        names["X"] = value
        exec(HEAD + source, names)
        del names["X"]
        return names.get("weight", llmc.MappedWeight(names.get("f"), llmc.ArrayWeight(torch.ones(2, 2)))).key

    return key


@pytest.mark.parametrize("source", READERS.values(), ids=READERS)
def test_a_weights_key_follows_what_its_function_reads(key, source):
    assert key(source, 2) == key(source, 2) != key(source, 3)


def test_a_value_that_the_function_does_not_read_leaves_the_key(key):
    source = "OTHER = [X]\nS = [1]\nf = lambda x: x * S[0]"
    assert key(source, 2) == key(source, 3)


def test_a_value_that_cannot_be_inspected_is_never_trusted(key):
    source = "S = (n for n in [X])\nf = lambda x: x * next(S)"
    assert key(source, 2) != key(source, 2)


@pytest.mark.parametrize(
    "source", ["S = X\nf = lambda x: x * np.load(S / 'scales.npy')", "S = f'{X}/scales.npy'\nf = lambda x: np.load(S)"]
)
def test_the_key_follows_a_file_that_the_function_names(key, tmp_path, source):
    (tmp_path / "scales.npy").write_text("a")
    first = key(source, tmp_path)
    assert key(source, tmp_path) == first
    (tmp_path / "scales.npy").write_text("bb")
    assert key(source, tmp_path) != first


@pytest.mark.parametrize("setting", ["weight.a = X", "S['a'] = X", "C.b = [X]"])
def test_a_subclasss_key_follows_its_attributes_and_what_its_methods_read(key, setting):
    source = (
        "S = {}\nclass C(llmc.RoundedWeight):\n def read_quantized(self, start, stop): return S\n"
        f"weight = C(llmc.ArrayWeight(torch.ones(2, 32)), llmc.Grid(4, 32))\n{setting}"
    )
    assert key(source, 2) == key(source, 2) != key(source, 3)


STORE = """
from llmc.compiler.work_cache import WorkCache
cache = WorkCache()
print(cache.get("calibrated-layer", "key") is not None)
with cache.put("calibrated-layer", "key"):
    pass
"""


def test_no_entry_outlives_a_change_to_any_file_of_llmc(tmp_path):
    package = shutil.copytree(Path(llmc.__file__).parent, tmp_path / "llmc", ignore=shutil.ignore_patterns("*.pyc"))

    def reused():
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "LLMC_CACHE": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-c", STORE], cwd=tmp_path, env=environment).strip() == b"True"

    assert [reused(), reused()] == [False, True]
    for name in ("compiler/interpreter.py", "compiler/weights/quantized.py", "added.py"):
        with (package / name).open("a") as file:
            file.write("\n# edited\n")
        assert not reused()
    (package / "added.py").rename(package / "passes" / "added.py")
    assert not reused()
