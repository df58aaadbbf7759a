"""Joins a Ray cluster that is already running. llmc never starts one."""

from __future__ import annotations

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from urllib.parse import urlsplit

from llmc.errors import InputError

_CONNECT_SECONDS = 5
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@contextmanager
def connected(address: str) -> Iterator[ModuleType]:
    """Connects to Ray and yields its module. If the caller is already connected, that is reused and left open."""
    place = _host_and_port(address)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray reads these on import. By default it tries for minutes, and swaps a loopback address for the public one.
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
    if place and place[0] in _LOOPBACK:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ImportError:
        raise InputError('--ray needs the ray package. In llmc\'s source folder, run: pip install ".[ray]"') from None
    if ray.is_initialized():
        yield ray
        return
    if place:
        _check_reachable(address, place)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
        except Exception as error:
            raise InputError(
                f"Cannot join the Ray cluster at {address}: {str(error).strip().rstrip('.')}. Check the address, and "
                "that this machine is one of its nodes: ray start --address HOST:PORT --num-cpus 0"
            ) from error
        yield ray
    finally:
        ray.shutdown()
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _host_and_port(address: str) -> tuple[str, int] | None:
    if address == "auto":
        return None
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme in ("", "ray") and parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f"{address!r} is not the address of a Ray cluster. Write HOST:PORT, ray://HOST:PORT or auto.")


def _check_reachable(address: str, place: tuple[str, int]) -> None:
    try:
        socket.create_connection(place, _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot reach a Ray cluster at {address}: {getattr(error, 'strerror', None) or error}. "
            "Check the address and that the cluster is running, or leave out --ray to work on this machine."
        ) from None
