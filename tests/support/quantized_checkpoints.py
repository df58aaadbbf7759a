"""Rewrites a tiny model in each quantized layout, with random codes, and saves a float twin with the same values."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import tiny_model

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Quantized:
    folder: Path
    twin: Path
    integers: list  # each matrix's signed integers, with its columns sorted by group


def words(fields, bits, axis, order=None):
    """Packs unsigned fields into int32 along an axis."""
    grouped = np.moveaxis(fields.numpy().astype(np.uint32), axis, -1)
    grouped = grouped.reshape(*grouped.shape[:-1], -1, 32 // bits)[..., order or slice(None)]
    packed = np.bitwise_or.reduce(grouped << np.arange(0, 32, bits, dtype=np.uint32), -1)
    return torch.from_numpy(np.moveaxis(packed, -1, axis).copy().view(np.int32))


@dataclass(frozen=True)
class Integers:
    layout: str
    bits: int = 4
    group_size: int = 32  # -1 is a whole row
    symmetric: bool = False
    act_order: bool = False
    negative_scales: bool = False
    scale_type: torch.dtype = torch.float16

    def config(self):
        if self.layout == "compressed-tensors":
            strategy = {"strategy": "group", "group_size": self.group_size} if self.group_size > 0 else {}
            weights = {"num_bits": self.bits, "type": "int", "symmetric": self.symmetric, "strategy": "channel"}
            groups = {"group_0": {"targets": ["Linear"], "weights": weights | strategy}}
            return {"quant_method": self.layout, "format": "pack-quantized", "config_groups": groups}
        shared = {"bits": self.bits, "group_size": self.group_size}
        shared |= {"autoround_version": "0.16.1"} if self.negative_scales else {}
        if self.layout == "awq":
            return shared | {"quant_method": "awq", "version": "GEMM", "zero_point": not self.symmetric}
        details = {"checkpoint_format": self.layout, "sym": self.symmetric, "desc_act": self.act_order}
        return shared | {"quant_method": "gptq", **details}

    def __call__(self, rows, columns):
        """Returns the tensors by suffix, the values and the integers."""
        middle, bits = 2 ** (self.bits - 1), self.bits
        groups = torch.arange(columns) // (self.group_size if self.group_size > 0 else columns)
        groups = groups[torch.randperm(columns)] if self.act_order else groups
        count = int(groups.max()) + 1
        codes = torch.randint(2 * middle, (rows, columns))
        zeros = torch.full((rows, count), middle) if self.symmetric else torch.randint(2 * middle, (rows, count))
        scales = (0.5 + torch.rand(rows, count)) / middle / columns**0.5
        scales = (scales * (torch.randn(rows, count).sign() if self.negative_scales else 1)).to(self.scale_type)
        if self.layout == "compressed-tensors":
            tensors = {"weight_packed": words(codes, bits, 1), "weight_shape": torch.tensor([rows, columns])}
            tensors |= {"weight_scale": scales} | (
                {} if self.symmetric else {"weight_zero_point": words(zeros, bits, 0)}
            )
            tensors |= {"weight_g_idx": groups.int()} if self.act_order else {}
        elif self.layout == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            tensors = {
                "qweight": words(codes.T, 4, 1, order),
                "qzeros": words(zeros.T, 4, 1, order),
                "scales": scales.T,
            }
        else:
            stored = words(zeros.T, bits, 1) - int(self.layout == "gptq") * words(torch.ones_like(zeros.T), bits, 1)
            tensors = {"qweight": words(codes.T, bits, 0), "qzeros": stored, "scales": scales.T, "g_idx": groups.int()}
        values = (codes - zeros[:, groups]) * scales.float()[:, groups]
        return tensors, values, (codes - middle)[:, groups.argsort(stable=True)]


@dataclass(frozen=True)
class Float8:
    block: tuple | None  # None is one scale in all, and (1, 0) one for each row

    def config(self):
        return {"quant_method": "fp8", "weight_block_size": list(self.block) if self.block and self.block[1] else None}

    def __call__(self, rows, columns):
        height, width = self.block or (rows, columns)
        width = width or columns
        codes = (torch.randn(rows, columns) * 50).to(torch.float8_e4m3fn)
        scales = (0.5 + torch.rand(-(-rows // height), -(-columns // width))) / 50 / columns**0.5
        values = codes.float() * torch.kron(scales, torch.ones(height, width))[:rows, :columns]
        stored = {"weight_scale_inv": scales if self.block else scales[0, 0], "input_scale": torch.tensor(1.0)}
        return {"weight": codes, **stored}, values, None


@dataclass(frozen=True)
class Float4:
    kind: str

    def config(self):
        if self.kind == "modelopt":
            return {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group" if self.kind == "nvfp4" else "group"}
        details = {"format": f"{self.kind}-pack-quantized", "config_groups": {"group_0": {"weights": weights}}}
        return {"quant_method": "compressed-tensors", **details}

    def __call__(self, rows, columns):
        codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
        packed = codes[:, ::2] | codes[:, 1::2] << 4
        if self.kind == "mxfp4":
            stored = torch.randint(121, 124, (rows, columns // 32), dtype=torch.uint8)
            tensors, scales = {"weight_packed": packed}, (2 ** (stored - 127.0)).repeat_interleave(32, 1)
        else:
            stored = (50 + 50 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
            tensors = {"weight_packed": packed, "weight_global_scale": torch.tensor([2048.0])}
            if self.kind == "modelopt":
                tensors = {"weight": packed, "weight_scale_2": torch.tensor(1 / 2048)}
            scales = stored.float().repeat_interleave(16, 1) / 2048
        return tensors | {"weight_scale": stored}, E2M1[codes.int()] * scales, None


@dataclass(frozen=True)
class Bitsandbytes:
    kind: str

    def config(self):
        return {"quant_method": "bitsandbytes", "load_in_8bit": self.kind == "int8", "bnb_4bit_quant_type": "nf4"}

    def __call__(self, rows, columns):
        if self.kind == "int8":
            codes, largest = torch.randint(-127, 128, (rows, columns), dtype=torch.int8), torch.rand(rows) / 3
            tensors = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
            return tensors, codes * largest[:, None] / 127, None
        codes, levels = torch.randint(16, (rows * columns,), dtype=torch.uint8), torch.rand(16) - 0.5
        state = {"shape": [rows, columns], "blocksize": 256}  # blocks run across rows
        scales = torch.rand(rows * columns // 256)
        tensors = {
            "weight": (codes[::2] << 4 | codes[1::2])[:, None],
            "weight.quant_map": levels,
            "weight.absmax": scales,
        }
        if self.kind == "nested":
            indices, table = torch.randint(256, scales.shape, dtype=torch.uint8), torch.rand(256) - 0.5
            outer = torch.rand(-(-len(scales) // 5)) / 2
            scales = table[indices.int()] * outer.repeat_interleave(5)[: len(scales)] + 0.4
            state |= {"nested_blocksize": 5, "nested_offset": 0.4}
            tensors |= {"weight.absmax": indices, "weight.nested_absmax": outer, "weight.nested_quant_map": table}
        tensors["weight.quant_state.bitsandbytes__nf4"] = torch.tensor(
            list(json.dumps(state).encode()), dtype=torch.uint8
        )
        return tensors, (levels[codes.int()] * scales.repeat_interleave(256)).view(rows, columns), None


def is_projection(name):
    return name.endswith(("_proj.weight", "c_attn.weight", "c_fc.weight", "w1.weight", "w2.weight", "w3.weight"))


def quantized_model(folder, scheme, model_type="llama", chosen=is_projection, **config) -> Quantized:
    twin = tiny_model(folder / "twin", model_type, **config)
    floats, stored, integers = load_file(twin / "model.safetensors"), {}, []
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name, weight in floats.items():
            if not chosen(name):
                stored[name] = weight
                continue
            parts, values, whole = scheme(*(weight.T if model_type == "gpt2" else weight).shape)
            floats[name] = values.T if model_type == "gpt2" else values
            stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
            integers.append(whole)
    shutil.copytree(twin, folder / "quantized")
    save(twin, floats)
    save(folder / "quantized", stored, quantization_config=scheme.config())
    return Quantized(folder / "quantized", twin, integers)


def save(folder, tensors=None, **config):
    if tensors is not None:
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
