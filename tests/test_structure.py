"""Rules for the source as a whole."""

import ast
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import grimp

import llmc


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and for type checkers count too."""
    graph = grimp.build_graph("llmc", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_type_checkers_see_every_public_name_as_it_is_at_run_time():
    module = ast.parse(Path(llmc.__file__).read_text())
    imports = [node for node in ast.walk(module) if isinstance(node, ast.ImportFrom) and "llmc" in node.module]
    typed = {alias.name: getattr(import_module(node.module), alias.name) for node in imports for alias in node.names}
    assert typed == {name: getattr(llmc, name) for name in llmc.__all__}
    assert {"Plan", "Generation", "Piece", "Shape"} <= typed.keys()
