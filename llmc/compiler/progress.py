"""The interface through which long tasks report progress. This base class reports nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]


class Progress:
    @contextmanager
    def task(self, name: str, total: float = 0) -> Iterator[Advance]:
        """Yields a function to call with each amount of work done. A total of 0 means that the length is unknown."""
        yield lambda _amount: None
