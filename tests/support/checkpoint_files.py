"""Small checkpoints in each form that people have, written by the libraries that write the real ones."""

import json

import torch
from safetensors.torch import save_file


def sample_tensors(dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    shapes = {"embed": (11, 6), "layers.0.weight": (5, 3, 2), "layers.0.bias": (5,), "scale": (), "empty": (0, 4)}
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}


def write_folder(folder, tensors=None, *, form="safetensors", shards=1, config=None):
    """`form` is safetensors, bin, or legacy for the format of PyTorch before 1.6."""
    tensors = sample_tensors() if tensors is None else tensors
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **(config or {})}))
    stem, suffix = ("model", "safetensors") if form == "safetensors" else ("pytorch_model", "bin")
    homes = {}
    for index in range(shards):
        name = f"{stem}.{suffix}" if shards == 1 else f"{stem}-{index + 1:05}-of-{shards:05}.{suffix}"
        part = dict(list(tensors.items())[index::shards])
        if form == "safetensors":
            save_file(part, folder / name, metadata={"format": "pt"})
        else:
            torch.save(part, folder / name, _use_new_zipfile_serialization=form == "bin")
        homes |= dict.fromkeys(part, name)
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def assert_holds(stored, tensors):
    assert set(stored) == set(tensors)
    for name, expected in tensors.items():
        assert (stored[name].name, stored[name].shape, stored[name].dtype) == (name, expected.shape, expected.dtype)
        assert torch.equal(stored[name].read(), expected)
        if expected.ndim:
            assert torch.equal(stored[name].read(1, 3), expected[1:3])
