"""How long work reports on itself. This base class reports to nobody."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]


class Progress:
    @contextmanager
    def task(self, name: str, total: float = 0) -> Iterator[Advance]:
        """Gives a function to call with each amount done. A total of 0 is work of unknown length."""
        yield lambda _amount: None
