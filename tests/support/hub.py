"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_API = re.compile(r"/api/models/([^/]+/[^/?]+)(/tree/)?")
_FILE = re.compile(r"/(.+?)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = repos  # each one's folder
        self.commit = "1" * 40
        self.refusals = {}  # status and error code, by repository, or by a file's name for GET
        self.asked, self.sent = [], []  # paths, and the names of the files that were downloaded
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        status, code, body = self._answer()
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def _answer(self):
        hub, api = self.server, _API.match(self.path)
        if not (match := api or _FILE.match(self.path)):
            return 404, None, b""
        repo = match[1]
        if repo in hub.refusals:
            return *hub.refusals[repo], b""
        if repo not in hub.repos:
            return 404, "RepoNotFound", b""
        if api:
            files = [
                {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0" * 40}
                for path in hub.repos[repo].iterdir()
            ]
            answer = files if api[2] else {"id": repo, "sha": hub.commit}
            return 200, None, json.dumps(answer).encode()
        if match[2] not in ("main", hub.commit):
            return 404, "RevisionNotFound", b""
        if not (path := hub.repos[repo] / match[3]).is_file():
            return 404, "EntryNotFound", b""
        if self.command == "GET":
            if path.name in hub.refusals:
                return *hub.refusals[path.name], b""
            hub.sent.append(path.name)
        return 200, None, path.read_bytes()

    def log_message(self, *_):
        pass
