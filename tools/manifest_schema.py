"""Writes the manifest's JSON Schema from its dataclasses: python -m tools.manifest_schema"""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from llmc.bundle import manifest

FILE = Path(manifest.__file__).with_name("manifest.schema.json")


def schema() -> dict[str, Any]:
    described = TypeAdapter(manifest.Manifest).json_schema()
    described["properties"]["format_version"] = {"const": manifest.FORMAT_VERSION}
    described["required"].append("format_version")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **described}


if __name__ == "__main__":
    FILE.write_text(json.dumps(schema(), indent=1) + "\n")
