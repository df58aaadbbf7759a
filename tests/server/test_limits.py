"""Who may use the server, how much they may send, and what happens when they leave."""

import signal
import socket
import time

import psutil
import pytest
from click.testing import CliRunner

from llmc.cli.main import main
from llmc.server.access import MAX_BODY_BYTES
from tests.support.serving import serving

# Some minutes of work.
LONG = {"prompt": [[1]] * 8, "n": 128, "max_tokens": 1000, "ignore_eos": True, "temperature": 1}


def test_it_listens_on_the_loopback_address_only(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [item.laddr.ip for item in sockets if item.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/v1/models", {"Host": "localhost:8000"}, 200),
        ("/v1/models", {"Host": "[::1]:8000"}, 200),
        ("/v1/models", {"Host": "localhost.example"}, 403),
        ("/v1/models", {"Origin": "https://site.example"}, 403),
        ("/v1/models", {"Authorization": ""}, 401),
        ("/health", {"Authorization": ""}, 200),
        ("/v1/embeddings", {}, 404),
        ("/v1/completions", {}, 405),
    ],
)
def test_headers_and_routes(server, path, headers, status):
    answered, body = server.fetch(path, **headers)
    assert (answered, "error" in body) == (status, status != 200)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[1]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": [1, "a"]}',
        b'{"prompt": [{"role": "user", "content": "a"}]}',
        b'{"prompt": []}',
        b"{}",
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_a_malformed_body_is_the_client_s_error(server, body):
    status, answer = server.fetch("/v1/completions", body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")


def test_a_body_over_the_limit_is_refused_before_it_is_sent_or_as_it_passes_the_limit(server):
    assert server.fetch("/v1/completions", b"", Content_Length=str(MAX_BODY_BYTES + 1))[0] == 413
    blocks = iter([b" " * 2**20] * (MAX_BODY_BYTES // 2**20) + [b" "])
    status, answer = server.fetch("/v1/completions", blocks)
    assert status == 413 and "16" in answer["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_clients_that_leave_stop_their_work(server, stream):
    server.wait_for_requests(0)
    connections = [server.send("/v1/completions", LONG | {"stream": stream}) for _ in range(3)]
    server.wait_for_requests(3)
    status, answer = server.fetch("/v1/completions", {"prompt": "a"})
    assert (status, answer["error"]["code"]) == (429, "queue_full")
    for connection in connections:
        connection.close()
    server.wait_for_requests(0)
    began = time.monotonic()
    assert server.fetch("/v1/completions", {"prompt": "a"})[0] == 200
    assert time.monotonic() - began < 10


def test_ctrl_c_tells_the_clients_that_are_left(assistant, tmp_path):
    with serving(assistant.path, tmp_path) as server:
        streaming = server.send("/v1/completions", LONG | {"stream": True}).getresponse()
        waiting = server.send("/v1/completions", LONG)
        server.wait_for_requests(2)
        server.process.send_signal(signal.SIGINT)
        assert b"shutting down" in streaming.read().splitlines()[-2]
        assert waiting.getresponse().status == 503
        assert server.process.wait(30) == 130


def test_a_port_in_use_is_a_plain_error(assistant):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(main, ["serve", str(assistant.path), "--port", str(taken.getsockname()[1])])
    assert result.exit_code == 2 and "Choose another --host or --port" in result.stderr
