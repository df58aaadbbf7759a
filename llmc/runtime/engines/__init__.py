"""One module per engine. A vendor's package is imported only when its engine is used."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from llmc.errors import UnsupportedError
from llmc.runtime.engines.tables import uncache_tables

if TYPE_CHECKING:
    from llmc.bundle.folder import BundleFolder
    from llmc.runtime.engines.base import Engine

ENTRY_POINT_GROUP = "llmc.engines"


def open_engine(bundle: BundleFolder, target_name: str | None = None, threads: int | None = None) -> Engine:
    """Returns the engine for one of a bundle's targets, by default the first. It loads no graph yet."""
    entry = bundle.manifest.targets[bundle.target_name(target_name)]
    uncache_tables(bundle.path, entry)
    try:
        return find_engine(entry.engine)(bundle.path, bundle.manifest, entry, threads)
    except ModuleNotFoundError as error:
        raise _missing_package(entry.engine, error) from error


def find_engine(name: str) -> type[Engine]:
    """Imports a built-in engine, or one that another package registers as an entry point."""
    module = f"{__name__}.{name}"
    try:
        if name.isidentifier() and find_spec(module) and (engine := getattr(import_module(module), "ENGINE", None)):
            return engine
        from importlib.metadata import entry_points  # slow to import, and rarely needed

        for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
            return entry_point.load()
    except ModuleNotFoundError as error:
        raise _missing_package(name, error) from error
    raise UnsupportedError(
        f"This bundle runs on the engine {name!r}, which is not installed. "
        "Install the package that provides it, or choose another of the bundle's targets with --target."
    )


def _missing_package(engine: str, error: ModuleNotFoundError) -> UnsupportedError:
    package = (error.name or engine).partition(".")[0].replace("_", "-")
    return UnsupportedError(
        f"The {engine} engine needs the Python package {package}, which is not installed. "
        f'Run `pip install {package}`, or `pip install ".[all]"` in llmc\'s source folder.'
    )
