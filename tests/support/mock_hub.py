"""A model hub on 127.0.0.1 that serves folders, and records what it is asked for."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "c0ffee" + "0" * 34


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = {}
        self.gated = set()
        self.ranges = "served"  # or "ignored", or "refused"
        self.hangs_up = False
        self.requests = []
        self.downloads = []


@contextmanager
def serving(monkeypatch, cache):
    """Points huggingface_hub at a new mock, and at an empty cache."""
    with MockHub() as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.hangs_up:
            return None
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not match or match[1] not in hub.repos:
            return self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        repo, action, revision, name = match.groups()
        if revision not in (None, "main", COMMIT):
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        folder = hub.repos[repo]
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        if action == "resolve":
            return self._send_file(repo, name, files.get(name))
        if action == "tree":
            answer = [{"type": "file", "path": n, "size": len(data), "oid": _oid(data)} for n, data in files.items()]
        else:
            answer = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        return self._send(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    do_HEAD = do_GET

    def _send_file(self, repo, name, data):
        hub = self.server
        if repo in hub.gated:
            return self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if data is None:
            return self._send(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        headers = {"ETag": f'"{_oid(data)}"', "X-Repo-Commit": COMMIT}
        wanted = re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))
        if wanted and hub.ranges == "refused":
            return self._send(416, b"", {})
        if wanted and hub.ranges == "served":
            return self._send(206, data[: int(wanted[1]) + 1], headers)
        if self.command == "GET" and not wanted:
            hub.downloads.append(name)
        return self._send(200, data, headers)

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()
