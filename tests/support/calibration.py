"""A tokenizer whose sequences a test can read, and helpers to write calibration files."""

import json
import re
from itertools import pairwise

from llmc.errors import InputError
from llmc.inputs.calibration_text import load_calibration

START = 1


class CharTokenizer:
    """One token a character, so that a test can read the sequences. `^` spells the start token."""

    def __init__(self, *, template=True, start=True, roles=("system", "user", "assistant")):
        self.has_chat_template, self.start, self.roles = template, start, roles
        self.chars_seen = self.longest_call = 0

    def encode(self, text, special_tokens):
        self.chars_seen += len(text)
        self.longest_call = max(self.longest_call, len(text))
        return [START] * (special_tokens and self.start) + [START if c == "^" else ord(c) for c in text]

    def encode_chat(self, messages, generation_prompt=True):
        if any(message["role"] not in self.roles for message in messages):
            raise InputError("The template refuses that role.")
        turns = "".join(f"[{message['role']}]{message['content']}" for message in messages)
        return self.encode("^" + turns + "[assistant]" * generation_prompt, False)


def load(path, tokenizer=None, preformatter=None, tokens=10_000, window=100):
    sequences = load_calibration(
        str(path), tokenizer or CharTokenizer(), preformatter=preformatter, tokens=tokens, window=window
    )
    assert all(0 < len(ids) <= window for ids in sequences)
    assert sum(map(len, sequences)) <= tokens
    return ["".join("^" if token == START else chr(token) for token in ids) for ids in sequences]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def chat(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def numbers(sequences):
    return sorted(int(re.search(r"#(\d+) ", text)[1]) for text in sequences)


def assert_spread(found, total, widest_gap):
    assert max(after - before for before, after in pairwise([0, *found, total])) <= widest_gap * total / len(found)
