"""Meta's own Llama files, `params.json` and one `.pth`, presented as a transformers checkpoint.

SpinQuant and QLoRA models come only in this form. Their integers are unpacked, one to an int8.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError
from torch import Tensor

from llmc.compiler.checkpoint.files import read_json_object
from llmc.compiler.checkpoint.quantized import PackedTensor, Scheme
from llmc.compiler.checkpoint.quantized.compressed_tensors import RowMajorTensor
from llmc.compiler.checkpoint.quantized.packed import FLOATS, Parts, refusal
from llmc.compiler.checkpoint.stored_tensor import StoredTensor
from llmc.errors import InputError

PARAMS_NAME = "params.json"

_OUTER_MODULES = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_TENSOR_NAME = re.compile(r"(layers\.\d+\.)?(.+?)(\.(?:weight|scales|zeros|adaptor\.[AB]\.weight))")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _Quantization(_Strict):
    group_size: int | None = None  # the scales' shapes decide, because published copies of this value disagree
    scheme: str | None = None
    spinquant: bool | None = None


class _Adapters(_Strict):
    rank: PositiveInt
    scale: float = 2.0


class MetaParams(_Strict):
    dim: PositiveInt
    n_layers: PositiveInt
    n_heads: PositiveInt
    vocab_size: PositiveInt
    n_kv_heads: PositiveInt | None = None
    hidden_dim: PositiveInt | None = None
    multiple_of: PositiveInt = 256
    ffn_dim_multiplier: PositiveFloat | None = None
    norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10_000.0
    use_scaled_rope: bool = False
    rope_scale_factor: PositiveFloat | None = None
    max_seq_len: int | None = None  # this and the next only size the caches of Meta's own runner
    max_batch_size: int | None = None
    quantization_args: _Quantization | None = None
    lora_args: _Adapters | None = None

    @property
    def mlp_width(self) -> int:
        width = int((self.ffn_dim_multiplier or 1) * (8 * self.dim // 3))
        return self.hidden_dim or -(-width // self.multiple_of) * self.multiple_of

    @property
    def is_spinquant(self) -> bool:
        """Meta's files do not say. Of its two quantized kinds, SpinQuant is the one without adapters."""
        stated = self.quantization_args.spinquant if self.quantization_args else False
        return self.lora_args is None if stated is None else stated

    def config(self) -> dict[str, Any]:
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": self.rope_theta}
        if self.use_scaled_rope:
            # The file has no factor: Llama 3.2's 1B and 3B use 32, and the wider Llama 3.1 uses 8.
            factor = self.rope_scale_factor or (32.0 if self.dim < 4096 else 8.0)
            rope |= {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            rope["original_max_position_embeddings"] = 8192
        return {
            "model_type": "llama",
            "hidden_size": self.dim,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.n_layers,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.n_kv_heads or self.n_heads,
            "vocab_size": self.vocab_size,
            "rms_norm_eps": self.norm_eps,
            "rope_parameters": rope,
            "max_position_embeddings": 131_072 if self.use_scaled_rope else 8192,
            "tie_word_embeddings": False,
        }

    def scheme(self) -> Scheme | None:
        if self.quantization_args is None:
            return None
        kind = "SpinQuant, with its Hadamard transform" if self.is_spinquant else "QLoRA" if self.lora_args else "int4"
        return Scheme(f"Meta's {kind}", True, _assemble, rounds_activations=True)

    def renamed(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Returns the tensors under transformers' names, with the rows of queries and keys in its order."""
        found = {}
        for name, tensor in tensors.items():
            if name == "rope.freqs":
                continue
            layer, module, rest = match.groups() if (match := _TENSOR_NAME.fullmatch(name)) else (None, "", "")
            known = (_LAYER_MODULES if layer else _OUTER_MODULES).get(module)
            if known is None or (".adaptor." in rest and not self.lora_args):
                raise refusal(f"a model in Meta's form that has the tensor {name}, given its {PARAMS_NAME}")
            if rest in (".scales", ".zeros") and self.quantization_args is None:
                raise InputError(
                    f"{name} is quantized, and {PARAMS_NAME} has no quantization_args. Use the file's own."
                )
            entry = replace(tensor, name=f"{f'model.{layer}' if layer else ''}{known}{rest}")
            entry = _as_matrix(entry) if "norm" not in module else entry
            if module in ("attention.wq", "attention.wk") and rest != ".adaptor.A.weight":
                given = {field.name: getattr(entry, field.name) for field in fields(entry)}
                entry = _PairsApart(**given, head_size=self.dim // self.n_heads)
            found[entry.name] = entry
        return found


def is_meta_form(names: Collection[str]) -> bool:
    return PARAMS_NAME in names and any(name.endswith(".pth") and "/" not in name for name in names)


def weight_file(names: Collection[str]) -> str:
    files = sorted(name for name in names if name.endswith(".pth") and "/" not in name)
    if len(files) > 1:
        raise InputError(
            f"Meta's form has one .pth file beside {PARAMS_NAME}, and this model has {', '.join(files[:5])}. "
            "Keep only the model's own, or if they are shards, export the model in its Hugging Face form."
        )
    return files[0]


def read_params(folder: Path) -> MetaParams:
    try:
        params = MetaParams.model_validate(read_json_object(folder / PARAMS_NAME))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{folder / PARAMS_NAME}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}. "
            "llmc reads Meta's form only for Llama 3. Correct the file, or export the model in its Hugging Face form."
        ) from None
    if params.dim % (2 * params.n_heads):
        raise InputError(f"{folder / PARAMS_NAME}: dim does not divide into n_heads of an even size. Correct them.")
    if params.is_spinquant and params.mlp_width.bit_count() != 1:
        raise refusal(f"SpinQuant weights whose MLP is {params.mlp_width} wide, which is not a power of two")
    return params


def _as_matrix(tensor: StoredTensor) -> StoredTensor:
    """Files have spare axes of 1, and may hold one scale a row as a vector."""
    kept = [axis for axis, size in enumerate(tensor.shape) if size != 1]
    if len(tensor.shape) == 2 or not 0 < len(kept) <= 2:
        return tensor
    strides = tensor.strides and (*(tensor.strides[axis] for axis in kept), 1)[:2]
    return replace(tensor, shape=(*(tensor.shape[axis] for axis in kept), 1)[:2], strides=strides)


@dataclass(frozen=True, kw_only=True)
class _PairsApart(StoredTensor):
    """Meta rotates adjacent channels of a head together, and transformers pairs its first half with its second."""

    head_size: int

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        rows, size = range(self.shape[0])[start:stop], self.head_size
        heads = super().read(rows.start // size * size, -(-rows.stop // size) * size)
        return heads.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)[rows.start % size :][: len(rows)]


def _assemble(tensor: StoredTensor, tensors: Mapping[str, StoredTensor]) -> PackedTensor | None:
    if tensor.dtype != torch.int8 or not tensor.name.endswith(".weight"):
        return None
    parts = Parts(tensors, tensor.name.removesuffix("weight"))
    rows, columns = parts.take("weight", [torch.int8], None, None).shape
    scales = parts.take("scales", FLOATS, rows, None)
    if columns % (groups := scales.shape[1]):
        raise parts.misfit(scales)
    found = {
        "codes": tensor,
        "scales": scales,
        "zero_points": parts.optional("zeros", (*FLOATS, torch.int8), rows, groups),
    }
    bits, size = 4 if ".layers." in tensor.name else 8, None if groups == 1 else columns // groups
    return RowMajorTensor.of(tensor.name, (rows, columns), found, bits=bits, group_size=size, symmetric=True)
