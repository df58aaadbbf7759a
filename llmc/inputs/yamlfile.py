"""Parses YAML with limits on its size and depth, and keeps line numbers for error messages."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from llmc.errors import InputError
from llmc.inputs.textfile import read_text
from llmc.inputs.values import shown

MAX_BYTES = 256_000
MAX_DEPTH = 20
MAX_ALIASES = 200
MAX_VALUES = 20_000

_TAG = "tag:yaml.org,2002:"
_TYPED_TAGS = {_TAG + name for name in ("bool", "int", "float")}
_KNOWN_TAGS = _TYPED_TAGS | {_TAG + name for name in ("null", "str", "timestamp", "seq", "map", "merge", "value")}


class YamlFile:
    """One YAML document. `root` is None if it is empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values = 0
        # Text pasted from a web page has no-break spaces, and PyYAML takes no tab after a colon or a value.
        text = read_text(path, MAX_BYTES).replace("\xa0", " ")
        text = re.sub(r"(?<=:)\t+|(?<!\t)\t+(?= *(?:#|$))", " ", text, flags=re.MULTILINE)
        documents = []
        try:
            self._loader = _Loader(text)
            while self._loader.check_node():
                node = self._loader.get_node()
                if node is not None and node.tag != _TAG + "null":
                    documents.append(node)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text.split("\n")) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise InputError(f"{path}, line {line}: remove the control character U+{error.character:04X}.") from None
        if len(documents) > 1:
            raise self.error(documents[1], "a second YAML document starts here. Keep one in each file.")
        self.root = documents[0] if documents else None

    def place(self, node: yaml.Node) -> str:
        return f"{self.path}, line {node.start_mark.line + 1}"

    def error(self, node: yaml.Node, message: str) -> InputError:
        return InputError(f"{self.place(node)}: {message}")

    def value(self, node: yaml.Node, *, typed: bool, depth: int = 1) -> Any:
        """Return the node as plain data. Unless `typed`, scalars stay text, so a revision like 0123456 is intact."""
        self._visit(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, typed=typed, depth=depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            pairs = self.pairs(node, depth)
            return {
                self.value(key, typed=typed, depth=depth + 1): self.value(item, typed=typed, depth=depth + 1)
                for key, item in pairs
            }
        if typed and node.tag in _TYPED_TAGS:
            try:
                return self._loader.construct_object(node)
            except (ValueError, LookupError):
                raise self.error(node, f"{shown(node.value)} is not of the type that its tag names.") from None
        return None if node.tag == _TAG + "null" else node.value

    def pairs(self, node: yaml.Node, depth: int = 0) -> list[tuple[yaml.Node, yaml.Node]]:
        """Return a mapping's keys and values, with `<<` merged in. A repeated key is an error."""
        self._visit(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, "expected 'key: value' lines, with a space after each colon.")
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key, "a key must be a name. Put it in quotes if it starts with [ or {.")
            if key.tag == _TAG + "merge":
                for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    for pair in self.pairs(source, depth + 1):
                        merged.setdefault(pair[0].value, pair)
            elif key.value in own:
                raise self.repeated(key, own[key.value][0])
            else:
                own[key.value] = (key, item)
        self._values += len(merged)
        return list((merged | own).values())

    def repeated(self, key: yaml.Node, first: yaml.Node) -> InputError:
        return self.error(
            key, f"the key {shown(key.value)} is repeated from line {first.start_mark.line + 1}. Keep one."
        )

    def _visit(self, node: yaml.Node, depth: int) -> None:
        """Check a node's tag, and check the limits again, because expanding aliases adds values and depth."""
        self._values += 1
        if self._values > MAX_VALUES:
            raise self.error(node, f"aliases expand past the limit of {MAX_VALUES:,} values. Use fewer.")
        if depth > MAX_DEPTH:
            raise self.error(node, f"aliases nest past the limit of {MAX_DEPTH} levels. Does one contain itself?")
        if node.tag not in _KNOWN_TAGS:
            raise self.error(node, f"the tag {shown(node.tag)} is not allowed. Write a plain value.")

    def _syntax_error(self, error: yaml.MarkedYAMLError, lines: list[str]) -> InputError:
        # An unclosed quote or bracket is noticed far below the line that opens it.
        opened_earlier = any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
        mark = (error.context_mark if opened_earlier else None) or error.problem_mark
        number = min(mark.line if mark else 0, len(lines) - 1)
        cause = f"{error.context or ''} {error.problem}"
        if isinstance(error, _OverLimit):
            remedy = "Simplify the file."
        elif "alias" in cause:
            remedy = "Put a glob that starts with * in quotes."
        elif lines[number].startswith("```"):
            remedy = "Remove the ``` lines."
        elif "\t" in lines[number]:
            remedy = "Use spaces, not tabs."
        else:
            remedy = "Check the indentation, quotes and brackets."
        return InputError(f"{self.path}, line {number + 1}: {error.problem}. {remedy}")


class _OverLimit(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    depth = aliases = nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.depth += 1
        self.nodes += 1
        self.aliases += self.check_event(yaml.AliasEvent)
        for used, limit, what in (
            (self.depth, MAX_DEPTH, "levels of nesting"),
            (self.aliases, MAX_ALIASES, "aliases"),
            (self.nodes, MAX_VALUES, "values"),
        ):
            if used > limit:
                raise _OverLimit(problem=f"over the limit of {limit:,} {what}", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


# YAML 1.1 reads 1e-3 as text.
_Loader.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "-+0123456789")
