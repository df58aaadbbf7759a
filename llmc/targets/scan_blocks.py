"""Computes a static step of linear attention in blocks of tokens, from matrix products and elementwise ops alone.

It is for engines that have neither a kernel for the recurrence nor a loop, and is written once for all of them.
"""

from __future__ import annotations

from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np

Value = TypeVar("Value")
Binary = Literal["add", "sub", "mul"]

BLOCK = 64


class TensorOps(Protocol[Value]):
    """Float tensors [heads, rows, columns], perhaps after a batch axis. Operands broadcast."""

    def binary(self, op: Binary, a: Value, b: Value) -> Value: ...
    def exp(self, x: Value) -> Value: ...
    def matmul(self, a: Value, b: Value) -> Value: ...
    def transposed(self, x: Value) -> Value: ...
    def rows(self, x: Value, start: int, stop: int) -> Value: ...
    def joined_rows(self, parts: list[Value]) -> Value: ...
    def constant(self, matrix: np.ndarray) -> Value: ...


class BlockScan(Generic[Value]):
    def __init__(self, ops: TensorOps[Value], state: Value) -> None:
        """`state` is [heads, key size, value size]. After `run`, it is the state that follows the step."""
        self._ops, self.state = ops, state

    def run(self, tokens: int, *inputs: Value) -> Value:
        """Returns the results for query, key, value, decay and perhaps beta, each [heads, tokens, size].

        The decay must be one number for each head: one for each channel has no block form.
        """
        results = []
        for start in range(0, tokens, BLOCK):
            stop = min(start + BLOCK, tokens)
            parts = [self._ops.rows(x, start, stop) for x in inputs] if tokens > BLOCK else inputs
            results.append(self._block(stop - start, *parts) if stop - start > 1 else self._token(*parts))
        return self._ops.joined_rows(results)

    def _token(self, q: Value, k: Value, v: Value, decay: Value, beta: Any = None) -> Value:
        ops, mul = self._ops, self._mul
        state = mul(self.state, ops.exp(decay))
        if beta is not None:
            v = mul(ops.binary("sub", v, ops.matmul(k, state)), beta)
        self.state = ops.binary("add", state, mul(ops.transposed(k), v))
        return ops.matmul(q, self.state)

    def _block(self, size: int, q: Value, k: Value, v: Value, decay: Value, beta: Any = None) -> Value:
        ops, mul, keys = self._ops, self._mul, self._ops.transposed(k)
        up_to, before = (ops.constant(np.tri(size, k=offset)) for offset in (0, -1))
        # Each span of decays is summed on its own. Differences of running sums would lose them in float16.
        between = mul(ops.exp(ops.matmul(up_to, mul(decay, before))), up_to)
        from_start = ops.exp(ops.matmul(up_to, decay))
        if beta is not None:
            overlaps = mul(mul(ops.matmul(k, keys), between), beta)
            wanted = ops.binary("sub", v, mul(ops.matmul(k, self.state), from_start))
            v = ops.matmul(self._inverse(size, overlaps), mul(wanted, beta))
        within = ops.matmul(mul(ops.matmul(q, keys), between), v)
        y = ops.binary("add", mul(ops.matmul(q, self.state), from_start), within)
        kept, to_end = (ops.rows(x, size - 1, size) for x in (from_start, between))
        self.state = ops.binary("add", mul(self.state, kept), ops.matmul(mul(keys, to_end), v))
        return y

    def _inverse(self, size: int, matrix: Value) -> Value:
        """Returns the inverse of I plus the matrix's part below the diagonal, by doubling its diagonal blocks.

        A series of powers takes fewer products, but its terms overflow when keys repeat.
        """
        ops, index = self._ops, np.arange(size)

        def corners(width: int) -> Value:
            block = index // width
            return self._mul(matrix, ops.constant((block[:, None] == block + 1) & (block % 2 == 0)))

        inverse = ops.binary("sub", ops.constant(np.eye(size)), corners(1))
        for width in (2**level for level in range(1, (size - 1).bit_length())):
            inverse = ops.binary("sub", inverse, ops.matmul(ops.matmul(inverse, corners(width)), inverse))
        return inverse

    def _mul(self, a: Value, b: Value) -> Value:
        return self._ops.binary("mul", a, b)
