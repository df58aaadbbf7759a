"""The one thread that runs the model, and the bounded queue of requests in front of it."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from llmc.runtime.decoders import Decoder
from llmc.server.errors import ApiError

Result = TypeVar("Result")


class _AbandonedError(Exception):
    pass


class Worker:
    def __init__(self, decoder: Decoder, max_queue: int) -> None:
        self._decoder = decoder
        self._max_queue = max_queue
        self._thread = ThreadPoolExecutor(1, "llmc-model")
        # With one thread, requests keep their order, and the allocator holds one arena for them instead of many.
        self._preparer = ThreadPoolExecutor(1, "llmc-requests")
        self._turn = asyncio.Lock()  # first come, first served
        self.requests = 0  # running and waiting

    @contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place for one request, or refuses it if the queue is full."""
        if self.requests > self._max_queue:
            message = f"The queue of {self._max_queue} requests is full. Try again, or raise the server's --max-queue."
            raise ApiError(message, 429, code="queue_full", headers={"Retry-After": "1"})
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def prepare(self, work: Callable[[], Result]) -> Result:
        """Runs work that needs no model, so that a bad request is refused without waiting for its turn."""
        return await asyncio.wrap_future(self._preparer.submit(work))

    async def run(self, job: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
        """Yields the job's items once its turn has come. Closing this ends the job at the model's next step."""
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        items: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()

        def check() -> None:
            if abandoned.is_set():
                raise _AbandonedError

        def post(callback: Any, *arguments: Any) -> None:
            with suppress(RuntimeError):  # the server has shut down
                loop.call_soon_threadsafe(callback, *arguments)

        def work() -> None:
            self._decoder.before_step = check
            try:
                for item in job:
                    check()
                    post(items.put_nowait, item)
                post(items.put_nowait, None)
            except _AbandonedError:
                pass
            except Exception as error:
                post(items.put_nowait, error)
            finally:
                self._decoder.before_step = lambda: None
                post(self._turn.release)  # the model does not wait for a client that reads slowly

        await self._turn.acquire()
        self._thread.submit(work)
        try:
            while (item := await items.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            abandoned.set()
