"""Passes for targets that quantize activations with static ranges. They run on the whole weight-quantized model.

`ShrinkFirstToken` and `BalanceCache` change neither the outputs nor the matrices. `ObserveRanges` runs after them.
"""

from llmc.passes.activations.cache_balance import BalanceCache
from llmc.passes.activations.first_token import ShrinkFirstToken
from llmc.passes.activations.ranges import ObserveRanges

__all__ = ["BalanceCache", "ObserveRanges", "ShrinkFirstToken"]
