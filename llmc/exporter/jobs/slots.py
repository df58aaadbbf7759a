"""Limits how many jobs use this machine's memory at once, however many more wait on a cluster."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager


class Slots:
    def __init__(self, count: int) -> None:
        self.count = count
        self.stop = threading.Event()  # set once a job has failed, or the user has interrupted
        self._free = threading.Semaphore(count)

    @contextmanager
    def taken(self) -> Iterator[None]:
        with self._free:
            self.check()
            yield

    def check(self) -> None:
        if self.stop.is_set():
            raise CancelledError
