"""`llmc serve` in a process of its own, where the compiler's libraries cannot be imported."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

import openai

KEY = "secret"
_MAIN = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
sys.modules.update(dict.fromkeys(["torch", "transformers", "safetensors", "onnx"]))
from llmc.cli.main import main
main()
"""


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    port: int
    client: openai.OpenAI

    def send(self, path, body=None, **headers):
        """Returns the open connection, without waiting for the answer."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict | list) and body else body
        headers = {"Authorization": f"Bearer {KEY}"} | {name.replace("_", "-"): v for name, v in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, path, body=None, **headers):
        response = self.send(path, body, **headers).getresponse()
        return response.status, json.load(response)

    def wait_for_requests(self, count):
        wait_for(lambda: self.fetch("/health")[1]["requests"] == count)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@contextmanager
def serving(bundle, folder, *flags):
    log = folder / "server.log"
    command = [sys.executable, "-c", _MAIN, "serve", bundle, "--port", "0", "--threads", "1", "--api-key", KEY, *flags]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            wait_for(lambda: "/v1" in log.read_text() or process.poll() is not None)
            address = re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text())
            assert address, log.read_text()
            with openai.OpenAI(base_url=address[0], api_key=KEY, max_retries=0) as client:
                yield Server(process, int(address[1]), client)
        finally:
            process.terminate()
    assert "Traceback" not in log.read_text(), log.read_text()
