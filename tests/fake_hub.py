"""A local HTTP server that implements the part of Hugging Face's API that downloads use."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0" * 20


class FakeHub(ThreadingHTTPServer):
    """Serves the files in `repos`, records the downloads, and injects faults on request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.revisions = {"main": COMMIT}
        self.downloads = []
        """The file name and start offset of each download."""
        self.connections = self.sent_bytes = 0
        self.drop_after = None
        """The number of body bytes after which each connection is closed."""
        self.damage = False
        """Whether to corrupt the files' content."""
        self.errors = {"listing": [], "metadata": [], "download": []}
        """The status and headers with which to answer the next requests of each kind."""
        self.stall = None
        """Where a response stalls until the client disconnects: listing, headers or body."""
        self.stalled, self.disconnected = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def get_request(self):
        self.connections += 1
        return super().get_request()

    def close(self):
        self.shutdown()
        self.server_close()


class _HubHandler(BaseHTTPRequestHandler):
    """Answers one request for a repository's file list or for one of its files."""

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        listing = re.fullmatch(r"/api/models/(.+)/revision/(.+)", path)
        if not (found := listing or re.fullmatch(r"/(.+)/resolve/\w+/(.+)", path)):
            return self._send(404, b"", {})
        repo, name = found.groups()
        kind = "listing" if listing else "metadata" if self.command == "HEAD" else "download"
        if errors := self.server.errors[kind]:
            status, headers = errors.pop(0)
            return self._send(status, b"", headers)
        if (files := self.server.repos.get(repo)) is None:
            return self._send(401, b"", {"X-Error-Code": "RepoNotFound"})
        if listing and name not in self.server.revisions:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if self.command == "GET" and self.server.stall in (["listing"] if listing else ["headers"]):
            return self._stall()
        if listing:
            siblings = [{"rfilename": each} for each in files]
            info = {"id": repo, "sha": self.server.revisions[name], "siblings": siblings}
            return self._send(200, json.dumps(info).encode(), {})
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        headers = {"ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if self.command == "GET":
            self.server.downloads.append((name, start))
        body = files[name][::-1] if self.server.damage else files[name]
        if self.command == "GET" and self.server.stall == "body":
            self._send(200, body, headers, len(body) // 2)
            return self._stall()
        end = re.search(r"-(\d+)", self.headers.get("Range", ""))
        part = body[start : int(end[1]) + 1 if end else None]
        self.server.sent_bytes += len(part) if self.command == "GET" else 0
        self._send(206 if start or end else 200, part, headers, self.server.drop_after)

    do_HEAD = do_GET

    def _stall(self):
        self.server.stalled.set()
        with suppress(ConnectionError):
            self.rfile.read(1)
        self.server.disconnected.set()

    def _send(self, status, body, headers, max_bytes=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # The download was cancelled or killed.
                self.wfile.write(body[:max_bytes])

    def log_message(self, *_):
        pass
