import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil
import pytest

import llmc
from tests.support.assistants import CONTEXT, PARAMETERS, WEATHER, ask
from tests.support.serving import serving

pytestmark = pytest.mark.full

CLIENTS, REQUESTS = 8, 200
KINDS = [
    {},
    {"temperature": 0.8, "seed": 3},
    {"tools": [WEATHER], "tool_choice": "required", "max_tokens": 90},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": PARAMETERS}}},
]


def request(number):
    """Prompts share starts of several lengths, so that each finds something else in the KV cache."""
    messages = [{"role": "system", "content": "Answer with care. " * (number % 5 * 4)}, *ask(f"Question {number}?")]
    return {"model": "tiny", "messages": messages, "max_tokens": 40, "logprobs": True} | KINDS[number % len(KINDS)]


def streamed(client, number, chunks=None):
    """Returns all that a reply holds but its random ids."""
    with client.chat.completions.create(**request(number), stream=True) as stream:
        choices = [chunk.choices[0].model_dump() for chunk in islice(stream, chunks)]
    for choice in choices:
        for call in choice["delta"]["tool_calls"] or ():
            del call["id"]
    return [json.dumps(choice) for choice in choices]


@pytest.mark.parametrize("target", ["native", "onnx", "openvino"])
def test_each_client_gets_the_reply_that_it_gets_alone_and_memory_stays_level(assistant, tmp_path, target):
    """8-bit activations make the rounding depend most on how tokens are grouped, and the scores show every bit."""
    options = {"precision": "A8W4", "method": "rtn", "context": CONTEXT, "verify": False}
    bundle = llmc.export(assistant.source, output=tmp_path / "bundle", targets=target, **options)
    with serving(bundle.path, tmp_path, "--model-name", "tiny") as server:
        alone = [streamed(server.client, number) for number in range(40)]
        assert len(set(map(tuple, alone))) == len(alone)

        def check(turn):
            number = turn * 7 % len(alone)
            chunks = len(alone[number]) // 2 if turn % 3 == 0 else None
            assert streamed(server.client, number, chunks) == alone[number][:chunks]

        def resident_after(turns):
            with ThreadPoolExecutor(CLIENTS) as clients:
                list(clients.map(check, turns))
            server.wait_for_requests(0)
            return psutil.Process(server.process.pid).memory_info().rss / 2**20

        warm = resident_after(range(len(alone)))
        last = resident_after(range(REQUESTS))
    print(f"{target}: {warm:.1f} MiB before {REQUESTS} requests, and {last:.1f} MiB after")
    assert last - warm < 3
