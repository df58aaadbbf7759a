"""The ops and quantization formats that a target supports. Passes read this, and never a target's name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmc.compiler.ir import Node

GroupSizes = tuple[int | None, ...]  # None means one scale per row

# Never add to these: a target that leaves `ops` at its default has no rule for a later op, and needs it decomposed.
BASE_OPS = frozenset(
    {
        *("input", "constant", "position", "embedding", "linear", "rms_norm", "layer_norm", "rope", "attention"),
        *("reshape", "transpose", "slice", "concat", "mean", "add", "sub", "mul", "div", "pow", "maximum", "minimum"),
        *("neg", "abs", "exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sigmoid", "softplus", "relu", "silu"),
        *("gelu", "gelu_tanh"),
    }
)


@dataclass(frozen=True)
class Capabilities:
    ops: frozenset[str] = BASE_OPS  # `legalize` decomposes the others
    # Bit width -> the group sizes that the target represents exactly, the one that runs best first.
    groups: Mapping[int, GroupSizes] = field(default_factory=lambda: {4: (64, 32, 128, None), 8: (None, 128, 64, 32)})
    most_scales: int | None = None  # per matrix; a matrix that would exceed it defaults to larger groups
    float_bits: tuple[int, ...] = (16, 32)  # the float widths that a matrix may be stored in
    signed_scales: bool = True
    bfloat16_scales: bool = False  # scales must be exact in bfloat16
    stepped_scales: bool = False  # LPBQ: a row's group scales must be multiples of 1/16 of its largest
    short_groups: bool = True  # a row's last group may be shorter than the others
    static_activations: bool = False  # needs `Node.range` on every node
    half_activations: bool = False  # computes in float16, so its passes measure the model's ranges
    max_file_bytes: int | None = None  # of one stage's weights
    head_slice_elements: int = 2**25  # the largest matrix that one head graph should hold
    features: frozenset[str] = frozenset()  # the optional op features that it supports: see `Op.features`
    normal_float_groups: GroupSizes = ()  # the group sizes at which it supports NF4
    folds_layers: bool = False  # equal layers share one binary, so mixed precision must keep them equal
    zero_points: bool = False  # it holds asymmetric integers

    def takes(self, node: Node) -> bool:
        """Returns whether the target has the node's op, with every optional feature that the node uses."""
        return node.op in self.ops and node.traits.features(node) <= self.features


def common(all_of: Sequence[Capabilities]) -> Capabilities:
    """Returns the capabilities that all of these targets share."""
    first = all_of[0]
    limits = [item.max_file_bytes for item in all_of if item.max_file_bytes]
    return Capabilities(
        ops=frozenset.intersection(*(item.ops for item in all_of)),
        groups={
            bits: tuple(size for size in sizes if all(size in item.groups.get(bits, ()) for item in all_of))
            for bits, sizes in first.groups.items()
        },
        most_scales=min((item.most_scales for item in all_of if item.most_scales), default=None),
        float_bits=tuple(bits for bits in first.float_bits if all(bits in item.float_bits for item in all_of)),
        signed_scales=all(item.signed_scales for item in all_of),
        bfloat16_scales=any(item.bfloat16_scales for item in all_of),
        stepped_scales=any(item.stepped_scales for item in all_of),
        short_groups=all(item.short_groups for item in all_of),
        static_activations=any(item.static_activations for item in all_of),
        half_activations=any(item.half_activations for item in all_of),
        max_file_bytes=min(limits, default=None),
        head_slice_elements=min(item.head_slice_elements for item in all_of),
        features=frozenset.intersection(*(item.features for item in all_of)),
        normal_float_groups=tuple(
            size for size in first.normal_float_groups if all(size in item.normal_float_groups for item in all_of)
        ),
        folds_layers=any(item.folds_layers for item in all_of),
        zero_points=all(item.zero_points for item in all_of),
    )
