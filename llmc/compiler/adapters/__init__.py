"""PEFT LoRA adapters: reading their folders, fitting them to a model, and carrying them in a program."""

from llmc.compiler.adapters.fitting import Adapter, fit_adapter
from llmc.compiler.adapters.folder import AdapterFolder, open_adapter
from llmc.compiler.adapters.programs import adapter_names, attach_adapters, graph_with_adapter, updates_of, with_adapter

__all__ = [
    "Adapter",
    "AdapterFolder",
    "adapter_names",
    "attach_adapters",
    "fit_adapter",
    "graph_with_adapter",
    "open_adapter",
    "updates_of",
    "with_adapter",
]
