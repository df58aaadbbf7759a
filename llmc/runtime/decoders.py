"""Computes logits from token ids, reusing the prefix that the KV cache already holds."""

from __future__ import annotations

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from llmc.errors import Error, UnsupportedError
from llmc.runtime.adapters import BASE_MODEL, Tensors
from llmc.runtime.bound_graph import engine_failure
from llmc.runtime.engines.base import Engine, FlexibleModel
from llmc.runtime.stages import StageRunner, Values
from llmc.runtime.state.base import Resumable
from llmc.runtime.state.buffers import Buffer
from llmc.runtime.state.checkpoints import Checkpoints
from llmc.runtime.state.saved import Header, Origin, open_session_file, write_session
from llmc.runtime.windows import plan_windows
from llmc.shapes import MAX_DRAFT_STEP

FLEXIBLE_BLOCK = 64  # tokens in a repeatable step: more would be a little faster, and leave less to reuse


class Decoder(ABC):
    """Runs a model with prefix caching.

    Every call passes its whole sequence, so callers may stop half-way, alternate between texts, or use several threads.
    """

    draft_step = 1  # the most tokens worth verifying in one step of speculative decoding

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.shapes = engine.manifest.static_shapes
        # Later prompts are expected to diverge where a prompt diverges from this one.
        self.likely_prompt: list[int] = []
        self.before_step: Callable[[], None] = lambda: None  # may raise, to abandon the call
        self.fed_tokens = 0  # computed so far, over all calls
        self._block = max(shape.tokens for shape in self.shapes)
        self._in_blocks = 0  # how many of the cached tokens `prefill_repeatably` computed in whole blocks
        self._cached: list[int] = []  # truncated before a step and extended after it, so it is valid after an interrupt
        self._position_offset = 0  # the LongRoPE offset that the cached tokens were computed with
        self._adapter: str | None = None  # and the adapter
        self._checkpoints = Checkpoints()
        declared = [*engine.target.static_states, *engine.target.interface.states]
        self.recurs = any(state.kind == "recurrent" for state in declared)
        self._last_prompt: tuple[list[int], np.ndarray] | None = None
        self._lock = threading.RLock()

    def prefill(
        self, prompt: list[int], next_prompt: Sequence[int] = (), adapter: str | None = None
    ) -> tuple[np.ndarray, int]:
        """Returns the logits of a prompt's last token, and how many of its tokens came from the cache.

        `next_prompt` is a guess at the following one. A checkpoint is kept where the two diverge.
        """
        with self._lock:
            self._switch_to(adapter)
            common, last = self._usable_prefix(prompt), self._last_prompt
            # Reuse the logits: recomputing only the last token rounds differently, and could change the reply.
            if last and last[0] == prompt and common == len(prompt):
                return last[1], common
            start = self._go_back(min(common, len(prompt) - 1))
            # Take a checkpoint where this prompt diverges from the cached text, since the next one may diverge there
            # too.
            guesses = (_common_length(list(guess), prompt) for guess in (self.likely_prompt, next_prompt))
            for fork in sorted({common, *guesses}) if self._forgets else ():
                if start < fork < len(prompt):
                    self._run(prompt[:fork], len(self._cached), 1)
                    self._checkpoints.take(fork, self._states())
            logits = self._run(prompt, len(self._cached), 1)
            self._checkpoints.take(len(prompt), self._states())
            self._last_prompt = (list(prompt), logits)
            return logits, start

    def prefill_repeatably(self, prompt: list[int], adapter: str | None = None) -> tuple[np.ndarray, int]:
        """Returns what `prefill` does, with logits that do not depend on what the cache held.

        Most engines' rounding depends on how tokens are grouped into steps. So the steps here are fixed blocks, and
        only whole blocks that were computed this way are reused.
        """
        if self.engine.same_bits:
            return self.prefill(prompt, adapter=adapter)
        with self._lock:
            self._switch_to(adapter)
            usable = min(self._usable_prefix(prompt), self._in_blocks if self._rewinds_exactly else 0, len(prompt) - 1)
            reused = self._go_back(usable - usable % self._block)
            if reused % self._block:
                reused = self._go_back(0)
            self._last_prompt = None
            for start in range(reused, len(prompt), self._block):
                end = min(start + self._block, len(prompt))
                logits = self._run(prompt[:end], start, 1)
                if end < len(prompt) and self._in_blocks == start:
                    self._in_blocks = end
                    self._checkpoints.take(end, self._states())
            return logits, reused

    def scan(self, prompt: list[int], first: int, visit: Callable[[np.ndarray], None], adapter: str | None) -> None:
        """Passes `visit` the logits from position `first` on, a step at a time. `prefill` then has nothing to do."""
        with self._lock:
            self._switch_to(adapter)
            start = self._go_back(min(self._usable_prefix(prompt), first))
            for block in self._feed(prompt, start, first):
                visit(self._finite(block, len(prompt)))
            self._checkpoints.take(len(prompt), self._states())
            self._last_prompt = (list(prompt), block[-1:].copy())

    def logits(self, ids: list[int], keep: int, adapter: str | None = None) -> np.ndarray:
        """Returns the float32 logits of the last `keep` tokens of `ids`."""
        with self._lock:
            self._switch_to(adapter)
            known = len(ids) - keep
            start = self._go_back(min(self._usable_prefix(ids), known))
            # A recurrent state cannot take back a rejected draft, so it is copied before one.
            if self.recurs and known and keep > 1:
                if start < known:
                    self._run(ids[:known], start, 1)
                self._checkpoints.take(start := known, self._states(), temporary=True)
            return self._run(ids, start, keep)

    def longest_draft(self, known: int) -> int:
        """Returns the most draft tokens to verify after `known` tokens. A draft never crosses LongRoPE's switch."""
        switch = self.engine.manifest.position_switch
        return min(self.draft_step - 1, switch - known) if known <= switch else self.draft_step - 1

    def cached_prefix(self, ids: list[int]) -> int:
        """Returns how many leading tokens of `ids` are in the KV cache."""
        return _common_length(self._cached, ids)

    @property
    def cached_tokens(self) -> int:
        return len(self._cached)

    def forget(self) -> None:
        with self._lock:
            self._cut(0)

    def close(self) -> None:
        """Releases the graphs and the state, once any step has ended. A later call loads them again."""
        with self._lock:
            self._cut(0)
            self._release()
            self.engine.use_adapter(None)

    def check_saveable(self) -> None:  # noqa: B027
        """Raises unless `save` and `restore` can work."""

    def save(self, path: Path, origin: Origin) -> None:
        with self._lock:
            # After an interrupted step, the states may cover fewer tokens than `_cached` lists.
            end = self._go_back(len(self._cached))
            if self.engine.manifest.position_offset(end) != self._position_offset:
                end = self._go_back(0)
            states = self._saveable_states(end) if end else {}
            earlier = self._checkpoints.lasting(end)

            def snapshots() -> Iterator[tuple[int, str, np.ndarray]]:
                yield from ((end, name, state.snapshot(end)) for name, state in states.items())
                yield from ((place, *item) for place, kept in earlier.items() for item in kept.items())

            write_session(path, Header(origin, list(self._cached), list(earlier), self._adapter), snapshots())

    def restore(self, path: Path, origin: Origin) -> None:
        """Replaces the cache with a saved one. If the saved states turn out to be damaged, the cache is left empty."""
        with self._lock, open_session_file(path, origin) as saved:
            tokens = saved.header.tokens
            if len(tokens) > self.engine.manifest.context:
                raise ValueError("it has more tokens than the cache holds")
            if saved.header.adapter not in (None, *self.engine.manifest.adapter_names):
                raise ValueError("it names an adapter that the bundle lacks")
            states = self._saveable_states(len(tokens)) if tokens else {}
            self._cut(0)
            self._adapter = saved.header.adapter
            checkpoints = Checkpoints()
            for position in [*sorted(saved.header.checkpoints), len(tokens)]:
                for name, state in states.items():
                    if position == len(tokens) or not state.keeps_history:
                        state.restore(position, saved.read(position, name))
                checkpoints.take(position, states)
            self._cached, self._checkpoints, self._last_prompt = list(tokens), checkpoints, None
            self._position_offset = self.engine.manifest.position_offset(len(tokens))

    @property
    @abstractmethod
    def load_seconds(self) -> float:
        """Returns the time spent loading graphs so far."""

    @property
    def _rewinds_exactly(self) -> bool:
        """Returns whether a step after a rewind rounds as if the later tokens had never been fed."""
        return True

    @property
    @abstractmethod
    def _forgets(self) -> bool:
        """Returns whether some state cannot be rewound to every earlier position, as with a ring or recurrent state."""

    @abstractmethod
    def _states(self) -> Mapping[str, Resumable]:
        """Returns the states that are allocated so far."""

    @abstractmethod
    def _saveable_states(self, position: int) -> Mapping[str, Resumable]:
        """Returns all the states, allocating them if necessary."""

    @abstractmethod
    def _release(self) -> None: ...

    @abstractmethod
    def _feed(self, ids: list[int], start: int, first_kept: int) -> Iterator[np.ndarray]:
        """Feeds `ids[start:]`, and yields the logits from position `first_kept` on, in new arrays."""

    def _switch_to(self, adapter: str | None) -> None:
        """Loads the adapter, and empties the cache if it was computed with another."""
        self.engine.use_adapter(adapter)
        if adapter != self._adapter:
            self._cut(0)
            self._adapter, self._last_prompt = adapter, None

    def _usable_prefix(self, ids: list[int]) -> int:
        """Returns the length of the reusable prefix. Crossing LongRoPE's switch invalidates the whole KV cache."""
        offset = self.engine.manifest.position_offset(len(ids))
        if offset != self._position_offset:
            self._cut(0)
            self._position_offset = offset
        return self.cached_prefix(ids)

    def _go_back(self, position: int) -> int:
        """Rewinds to the latest position, up to `position`, from which every state can resume, and returns it."""
        self._cut(position)
        if not self._can_resume(position):
            tokens, self._cached = self._cached, []
            position = self._checkpoints.restore_last(self._states())
            self._cached = tokens[:position] if self._can_resume(position) else []
            self._cut(len(self._cached))
        return len(self._cached)

    def _can_resume(self, position: int) -> bool:
        return not position or all(state.can_resume(position) for state in self._states().values())

    def _cut(self, position: int) -> None:
        del self._cached[position:]
        self._in_blocks = min(self._in_blocks, position)
        self._checkpoints.drop_after(position)

    def _run(self, ids: list[int], start: int, keep: int) -> np.ndarray:
        return self._finite(_gather(self._feed(ids, start, len(ids) - keep), keep), len(ids))

    def _finite(self, logits: np.ndarray, tokens: int) -> np.ndarray:
        # argmax and argmin both stop at a NaN. They take half the time of np.isfinite, and no memory.
        if not math.isfinite(logits.item(logits.argmax()) - logits.item(logits.argmin())):
            self.close()  # the cache may hold NaN
            raise Error(
                f"The model gave logits that are not finite, within its first {tokens} tokens. "
                "Run `llmc verify` on the bundle to find the cause, or export it at a higher precision."
            )
        return logits


class StaticDecoder(Decoder):
    """Runs the static graphs, stage after stage."""

    def __init__(self, engine: Engine, devices: Sequence[str]) -> None:
        super().__init__(engine)
        self._buffers: dict[str, Buffer] = {}
        placed = zip(engine.target.stages, devices, strict=True)
        self._runners = [StageRunner(engine, stage, device, self._buffers) for stage, device in placed]
        self._body = [runner for runner in self._runners if runner.stage.role != "head"]
        self._heads = [runner for runner in self._runners if runner.stage.role == "head"]
        self._appends_only = all(state.kind == "append" for state in engine.target.static_states)
        self.draft_step = max((shape.tokens for shape in self.shapes if shape.tokens <= MAX_DRAFT_STEP), default=1)

    @property
    def load_seconds(self) -> float:
        return sum(runner.load_seconds for runner in self._runners)

    @property
    def _forgets(self) -> bool:
        return not self._appends_only

    def _states(self) -> Mapping[str, Resumable]:
        return self._buffers

    def _saveable_states(self, position: int) -> Mapping[str, Resumable]:
        for runner in self._body:
            runner.allocate(position)
        return self._buffers

    def _release(self) -> None:
        for runner in self._runners:
            runner.close()

    def _feed(self, ids: list[int], start: int, first_kept: int) -> Iterator[np.ndarray]:
        for window in plan_windows(self.shapes, start, len(ids)):
            self.before_step()
            self._cut(window.start if self._appends_only else window.start + window.skip)
            x, values = window.take(ids), Values()
            for runner in self._body:
                runner.position_offset = self._position_offset
                x = runner.run(x, window, values)
            self._cached += ids[len(self._cached) : window.end]
            self.fed_tokens += window.count - window.skip
            kept = slice(max(window.skip, first_kept - window.start), window.count)
            if kept.start < kept.stop:
                values = {name: rows[kept] for name, rows in values.items()}
                slices = [head.run(x[kept], None, values) for head in self._heads] or [x[kept]]
                yield slices[0] if len(slices) == 1 else np.concatenate(slices, axis=1)


class FlexibleDecoder(Decoder):
    """Runs the one graph whose token count is dynamic, with no padding."""

    def __init__(self, engine: Engine, device: str = "cpu", lean: bool = False) -> None:
        super().__init__(engine)
        self.draft_step = MAX_DRAFT_STEP if engine.checks_drafts else 1
        self._load = engine.load_flexible_lean if lean else partial(engine.load_flexible_on, device)
        self._step = engine.manifest.flexible_step
        self._block = min(self._step, FLEXIBLE_BLOCK)
        self._appends_only = all(state.kind == "append" for state in engine.target.interface.states)
        self._load_seconds = 0.0
        self._model: FlexibleModel | None = None
        self._bound_adapter: Tensors | None = BASE_MODEL
        self._loaded()

    @property
    def load_seconds(self) -> float:
        return self._load_seconds

    @property
    def _forgets(self) -> bool:
        return not self._appends_only

    @property
    def _rewinds_exactly(self) -> bool:
        return getattr(self._model, "rewinds_exactly", True)

    def _states(self) -> Mapping[str, Resumable]:
        return getattr(self._model, "states", {})

    def check_saveable(self) -> None:
        if not hasattr(self._loaded(), "states"):
            remedy = (
                "the static graphs (--static), or another target" if self.engine.target.stages else "another target"
            )
            raise UnsupportedError(
                f"The {self.engine.target.engine} engine does not expose its KV cache, so it cannot be saved or "
                f"restored. Run {remedy}."
            )

    def _saveable_states(self, position: int) -> Mapping[str, Resumable]:
        self.check_saveable()
        return self._states()

    def _release(self) -> None:
        self._model, self._bound_adapter = None, BASE_MODEL

    def _loaded(self) -> FlexibleModel:
        if self._model is None:
            began = time.perf_counter()
            try:
                self._model = self._load()
            except Error:
                raise
            except Exception as error:
                raise engine_failure(f"load {self.engine.target.flexible}", error) from error
            self._load_seconds += time.perf_counter() - began
        return self._model

    def _feed(self, ids: list[int], start: int, first_kept: int) -> Iterator[np.ndarray]:
        model = self._loaded()
        if self.engine.manifest.position_switch:
            model.position_offset = self._position_offset
        for first in range(start, len(ids), self._step):
            self.before_step()
            step = ids[first : first + self._step]
            keep = min(len(step), first + len(step) - first_kept)
            try:
                self._bind_adapter(model)
                logits = model.run(np.array(step, np.int64), first, max(keep, 1))
            except Error:
                self.close()
                raise
            except Exception as error:
                self.close()
                raise engine_failure(f"run {self.engine.target.flexible}", error) from error
            self._cached += step
            self.fed_tokens += len(step)
            if keep > 0:
                yield np.array(logits, np.float32)

    def _bind_adapter(self, model: FlexibleModel) -> None:
        if self._bound_adapter is not self.engine.adapter:
            self._bound_adapter = None  # an interrupt may leave only some ports bound
            model.bind_adapter(self.engine.adapter)
            self._bound_adapter = self.engine.adapter


def _common_length(known: list[int], ids: list[int]) -> int:
    if ids[: len(known)] == known:
        return len(known)
    return next((index for index, (a, b) in enumerate(zip(known, ids, strict=False)) if a != b), len(ids))


def _gather(blocks: Iterator[np.ndarray], rows: int) -> np.ndarray:
    """Concatenates blocks of rows as they arrive, so that a long text's logits are never in memory twice."""
    joined = next(blocks)
    done = len(joined)
    if done < rows:
        first, joined = joined, np.empty((rows, joined.shape[1]), np.float32)
        joined[:done] = first
    for block in blocks:
        joined[done : done + len(block)] = block
        done += len(block)
    return joined
