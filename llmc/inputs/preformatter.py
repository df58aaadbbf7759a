"""Preformatters: JSON files that wrap each calibration prompt in a model's own markup."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from llmc.errors import InputError
from llmc.inputs.calibration_records import Prompt
from llmc.inputs.json_text import parse_json
from llmc.inputs.textfile import read_text

MAX_PREFORMATTER_BYTES = 1 << 20


@dataclass(frozen=True)
class Preformatter:
    without_input: str
    with_input: str | None
    unusable_input_form: bool = False

    def wrap(self, prompt: Prompt) -> str:
        """Return the prompt inside the template, then its reply. Braces in either stay as they are."""
        if prompt.system:
            prompt = replace(prompt, instruction=f"{prompt.system}\n\n{prompt.instruction}")
        if not (prompt.input and self.with_input):
            return self.without_input.replace("{instruction}", prompt.request) + prompt.reply
        values = {"{instruction}": prompt.instruction, "{input}": prompt.input}
        return re.sub(r"\{instruction\}|\{input\}", lambda match: values[match[0]], self.with_input) + prompt.reply


def load_preformatter(path: Path) -> Preformatter:
    document = parse_json(read_text(path, MAX_PREFORMATTER_BYTES), str(path))
    fields = {key.strip().lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    template = fields.get("prompt_no_input")
    if not isinstance(template, str):
        raise InputError(
            f'{path}: a preformatter is a JSON object with a string under "prompt_no_input", '
            'such as {"prompt_no_input": "User: {instruction}\\nAssistant:"}.'
        )
    if "{instruction}" not in template:
        raise InputError(f'{path}: "prompt_no_input" has no {{instruction}}. Put that where each prompt should go.')
    with_input = fields.get("prompt_input")
    if not (isinstance(with_input, str) and "{instruction}" in with_input and "{input}" in with_input):
        return Preformatter(template, None, unusable_input_form=bool(with_input))
    return Preformatter(template, with_input)
