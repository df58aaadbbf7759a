"""Adapters as the `.onnx_adapter` files that onnxruntime-genai's `Adapters.load` takes."""

from __future__ import annotations

from pathlib import Path

from llmc.targets.adapter_files import AdapterForm, Tensors


def _write(tensors: Tensors, path: Path) -> None:
    from llmc.runtime.engines.ort_support import onnxruntime

    arrays = {name: weight.read().contiguous().numpy() for name, weight in tensors.items()}
    adapter = onnxruntime.AdapterFormat()
    adapter.set_parameters({name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()})
    adapter.export_adapter(str(path))


# The arrays, and the flatbuffer, which is copied when it grows.
ADAPTER_FORM = AdapterForm("onnx_adapter", write=_write, copies=4)
