"""Passes for targets whose activations are integers on fixed grids. They take the quantized whole model.

`ShrinkFirstToken` and `BalanceCache` keep the model's results and its matrices, and `ObserveRanges` goes after them.
"""

from llmc.passes.activations.cache_balance import BalanceCache
from llmc.passes.activations.first_token import ShrinkFirstToken
from llmc.passes.activations.ranges import ObserveRanges

__all__ = ["BalanceCache", "ObserveRanges", "ShrinkFirstToken"]
