"""The parts of a multimodal model that a bundle leaves out."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from llmc.bundle.manifest import SourceModel

# The keys of config.json that describe each tower.
_TOWER_KEYS = {
    "vision": re.compile(r"(\w+_)?(vision|visual|image|video|vq)(_\w+)?_config|mm_vision_tower"),
    "audio": re.compile(r"(\w+_)?(audio|speech)(_\w+)?_config"),
}
# The fallback by model type. Fuyu's config has no such key, and the first release's bundles record no towers.
_TOWERS_BY_TYPE = {
    **dict.fromkeys(("emu3", "fuyu", "gemma3", "git", "got_ocr2", "mllama", "mistral3", "paligemma"), ("vision",)),
    **dict.fromkeys(("idefics2", "idefics3", "smolvlm", "llava", "llava_next", "llava_onevision"), ("vision",)),
    **dict.fromkeys(("aya_vision", "internvl", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"), ("vision",)),
    **dict.fromkeys(("gemma3n", "gemma4", "gemma4_unified", "phi4_multimodal"), ("vision", "audio")),
    **dict.fromkeys(("moshi", "moss_transcribe_diarize"), ("audio",)),
}


def other_towers(config: Mapping[str, Any]) -> list[str]:
    """Returns the vision and audio towers that a checkpoint's config.json describes."""
    towers = [
        tower for tower, keys in _TOWER_KEYS.items() if any(config[key] and keys.fullmatch(key) for key in config)
    ]
    return towers or list(_TOWERS_BY_TYPE.get(str(config.get("model_type")), ()))


def dropped_towers(model: SourceModel) -> list[str]:
    return model.dropped_towers or list(_TOWERS_BY_TYPE.get(model.model_type, ()))


def describe_dropped(towers: Sequence[str]) -> str:
    return f"only the text tower is kept, so there is no {' or '.join(towers)} input"
