from dataclasses import dataclass
from pathlib import Path

import pytest

import llmc
from tests.support.adapters import NARROW, WIDE, peft_model, save_adapter
from tests.support.models import tiny_model


@dataclass(frozen=True)
class Sources:
    model: Path
    adapters: dict[str, Path]
    peft: dict  # by adapter, with the base model under None

    def export(self, output, **options):
        usual = {"adapters": self.adapters, "precision": "FP32", "shapes": "8t48c,1t48c", "verify": False}
        return llmc.export(self.model, output=output, **usual | options)


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    model = tiny_model(folder / "model", tie_word_embeddings=True, vocab_size=300)
    adapters = {
        "wide": save_adapter(model, folder / "wide-lora", **WIDE),
        "narrow": save_adapter(model, folder / "narrow-lora", seed=1, spread=0.12, **NARROW),
    }
    return Sources(model, adapters, {name: peft_model(model, adapters.get(name)) for name in (None, *adapters)})


@pytest.fixture(scope="session")
def bundle(sources, tmp_path_factory):
    """Rotated, on every target that switches adapters."""
    targets = ["onnx", "openvino", "onnx-genai", "openvino-genai", "native"]
    return sources.export(tmp_path_factory.mktemp("bundle") / "out", targets=targets, rotate=True, chunks=2)
