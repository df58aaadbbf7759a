"""Hashes llmc itself, so that cached work is not reused after the code changes."""

import hashlib
from functools import cache
from importlib.metadata import distributions
from pathlib import Path


@cache
def source_identity() -> str:
    """Return a hash of the path and content of every file in the package, bytecode and hidden files aside."""
    package = Path(__file__).parents[1]
    files = {path.relative_to(package).as_posix(): path for path in package.rglob("[!.]*") if path.is_file()}
    result = hashlib.sha256()
    for name in sorted(files):
        if "__pycache__" not in name:
            result.update(f"{name}\0".encode() + hashlib.sha256(files[name].read_bytes()).digest())
    return result.hexdigest()


@cache
def package_identity() -> str:
    """Return a hash of llmc's source, and of the versions of the libraries that it computes with."""
    versions = (distribution.version for name in ("torch", "numpy") for distribution in distributions(name=name))
    return hashlib.sha256(" ".join([source_identity(), *versions]).encode()).hexdigest()
