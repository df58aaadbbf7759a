"""The ops, by family. Every module here is imported, so a new op is a new file that calls `define`.

Shapes are per token, and `axis` attributes count in them. Tensors at evaluation are [tokens, *shape].
"""

from importlib import import_module
from pkgutil import iter_modules


def import_families() -> None:
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")


import_families()
