"""How much each calibration token counts, for the few that behave unlike the rest.

Most models park their attention on a sequence's first token, the sink, and give it a hidden state thousands of times
the usual size.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from llmc.compiler.calibration import Stream
from llmc.compiler.interpreter import first_tokens
from llmc.compiler.ir import Node, nodes_needed
from llmc.passes.quantize.gptq.solver import FITTED_SHARE

_SINK_WEIGHT = 36.0  # how many tokens a sink counts for, in the matrices that give keys and values
_ALIKE = 0.9  # the length of the first tokens' mean direction
_LARGEST_OVER_MEDIAN = 10.0


def has_sinks(nodes: Sequence[Node], stream: Stream) -> bool:
    """Returns whether these nodes give keys or values, from an input that is the same at any text's first token.

    Without a BOS token, first tokens are arbitrary words until the layer that makes the sink.
    """
    attention = [item for item in stream.graph.find("attention") if item.layer == nodes[0].layer]
    if set(nodes).isdisjoint(nodes_needed([x for item in attention for x in item.inputs[1:]], stream.values)):
        return False
    batches = zip(stream.read(nodes[0].inputs[0]), stream.lengths, strict=True)
    firsts = torch.cat([x[first_tokens(lengths)].flatten(1) for x, lengths in batches])
    return float(functional.normalize(firsts).mean(0).norm()) > _ALIKE


def with_sinks_weighted(given: Tensor, error: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Scales up each sink, whose error reaches every token. Its correction cannot overfit, so it is applied whole."""
    firsts, given = first_tokens(lengths), given.clone()
    given[firsts] *= _SINK_WEIGHT**0.5
    error[firsts] *= _SINK_WEIGHT**0.5 / FITTED_SHARE
    return given, error


def outlier_factors(rows: Tensor) -> Tensor:
    """Returns a factor for each row, which shrinks a massive one to a few times the median, and is 1 for the others.

    The next norm divides a massive token's error by its size. At full weight, fitting a few would spoil all the rest.
    """
    sizes = rows.norm(dim=-1, keepdim=True)
    limit = _LARGEST_OVER_MEDIAN * sizes.median()
    return torch.where((sizes > limit) & (limit > 0), limit / sizes, 1.0)
