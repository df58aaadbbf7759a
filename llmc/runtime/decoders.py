"""From token ids to logits, reusing whatever prefix the cache already holds."""

from __future__ import annotations

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from llmc.errors import Error
from llmc.runtime.engines.base import Engine, FlexibleModel
from llmc.runtime.stages import StageRunner, engine_failure
from llmc.runtime.windows import plan_windows
from llmc.shapes import MAX_DRAFT_STEP

DEFAULT_FLEXIBLE_STEP = 256


class Decoder(ABC):
    """Every call names its whole sequence, so callers may stop half-way or take turns."""

    draft_step = 1  # the most tokens worth checking in one step

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.shapes = engine.manifest.static_shapes
        self._cached: list[int] = []  # cut back before a step and extended after it, so an interrupt leaves it true
        self._last_prompt: tuple[list[int], np.ndarray] | None = None
        self._lock = threading.Lock()

    def prefill(self, prompt: list[int]) -> tuple[np.ndarray, int]:
        """The logits of a prompt's last token, and how many of its tokens came from the cache."""
        cached, last = self.cached_prefix(prompt), self._last_prompt
        # Feeding the last token alone would round differently, and one prompt could get two different replies.
        if last and last[0] == prompt and cached == len(prompt):
            return last[1], cached
        logits = self.logits(prompt, 1)
        self._last_prompt = (list(prompt), logits)
        return logits, min(cached, len(prompt) - 1)

    def logits(self, ids: list[int], keep: int) -> np.ndarray:
        """The float32 logits of the last `keep` tokens of `ids`."""
        with self._lock:
            first_kept = len(ids) - keep
            steps = self._feed(ids, min(self.cached_prefix(ids), first_kept), first_kept)
            logits = _gather(steps, keep)
            # Both searches stop at a NaN. They take half the time of np.isfinite, and no memory.
            if not math.isfinite(logits.item(logits.argmax()) - logits.item(logits.argmin())):
                self.close()  # the cache may hold NaN
                raise Error(
                    f"The model gave logits that are not finite, within its first {len(ids)} tokens. "
                    "Run `llmc verify` on the bundle to find the cause, or export it at a higher precision."
                )
            return logits

    def cached_prefix(self, ids: list[int]) -> int:
        """How many leading tokens of `ids` are in the cache."""
        cached = self._cached
        if ids[: len(cached)] == cached:
            return len(cached)
        return next((index for index, (a, b) in enumerate(zip(cached, ids, strict=False)) if a != b), len(ids))

    def forget(self) -> None:
        with self._lock:
            self._cached.clear()

    @property
    @abstractmethod
    def load_seconds(self) -> float:
        """Time spent loading graphs so far."""

    @abstractmethod
    def close(self) -> None:
        """Releases the graphs and the cache. A later call loads them again."""

    @abstractmethod
    def _feed(self, ids: list[int], start: int, first_kept: int) -> Iterator[np.ndarray]:
        """Feeds `ids[start:]`, and yields the logits from position `first_kept` on, in arrays of their own."""


class StaticDecoder(Decoder):
    """Runs the static graphs, stage after stage."""

    def __init__(self, engine: Engine, devices: Sequence[str]) -> None:
        super().__init__(engine)
        self._runners = [StageRunner(engine, *placed) for placed in zip(engine.target.stages, devices, strict=True)]
        self._body = [runner for runner in self._runners if runner.stage.role != "head"]
        self._heads = [runner for runner in self._runners if runner.stage.role == "head"]
        self.draft_step = max((shape.tokens for shape in self.shapes if shape.tokens <= MAX_DRAFT_STEP), default=1)

    @property
    def load_seconds(self) -> float:
        return sum(runner.load_seconds for runner in self._runners)

    def close(self) -> None:
        self._cached.clear()
        for runner in self._runners:
            runner.close()

    def _feed(self, ids: list[int], start: int, first_kept: int) -> Iterator[np.ndarray]:
        for window in plan_windows(self.shapes, start, len(ids)):
            del self._cached[window.start :]
            x = window.take(ids)
            for runner in self._body:
                x = runner.run(x, window)
            self._cached += ids[window.start : window.end]
            rows = x[max(window.skip, first_kept - window.start) : window.count]
            if len(rows):
                slices = [head.run(rows) for head in self._heads]
                yield slices[0] if len(slices) == 1 else np.concatenate(slices, axis=1)


class FlexibleDecoder(Decoder):
    """Runs the one graph whose token count is free, with no padding."""

    draft_step = MAX_DRAFT_STEP

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        widest = max(shape.tokens for shape in self.shapes)
        self._step = widest if widest > 1 else DEFAULT_FLEXIBLE_STEP
        self._load_seconds = 0.0
        self._model: FlexibleModel | None = self._load()

    @property
    def load_seconds(self) -> float:
        return self._load_seconds

    def close(self) -> None:
        self._cached.clear()
        self._model = None

    def _load(self) -> FlexibleModel:
        began = time.perf_counter()
        try:
            model = self.engine.load_flexible()
        except Error:
            raise
        except Exception as error:
            raise engine_failure(f"load {self.engine.target.flexible}", error) from error
        self._load_seconds += time.perf_counter() - began
        return model

    def _feed(self, ids: list[int], start: int, first_kept: int) -> Iterator[np.ndarray]:
        if self._model is None:
            self._model = self._load()
        for first in range(start, len(ids), self._step):
            step = ids[first : first + self._step]
            keep = min(len(step), first + len(step) - first_kept)
            del self._cached[first:]
            try:
                logits = self._model.run(np.array(step, np.int64), first, max(keep, 1))
            except Error:
                self.close()
                raise
            except Exception as error:
                self.close()
                raise engine_failure(f"run {self.engine.target.flexible}", error) from error
            self._cached += step
            if keep > 0:
                yield np.array(logits, np.float32)


def _gather(blocks: Iterator[np.ndarray], rows: int) -> np.ndarray:
    """Joins blocks of rows as they come, so that a long text's logits are never held twice."""
    joined = next(blocks)
    done = len(joined)
    if done < rows:
        first, joined = joined, np.empty((rows, joined.shape[1]), np.float32)
        joined[:done] = first
    for block in blocks:
        joined[done : done + len(block)] = block
        done += len(block)
    return joined
