"""A Hub on loopback with one repository, team/net, for the real client."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        folder = self.server.folder
        files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if refusals := [each for each in self.server.refusals if each[0] in path]:
            self.server.refusals.remove(refusals[0])
            self.answer(refusals[0][1], b"")
        elif "/team/net" not in path:
            self.answer(404, b"", "RepoNotFound")
        elif "/revision/" in path and not path.endswith(("/main", "/v2", "/refs/pr/1", COMMIT)):
            self.answer(404, b"", "RevisionNotFound")
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": 1, "oid": "0" * 40} for n in files]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": "team/net", "sha": COMMIT}).encode())
        elif name in files:
            self.answer(200, files[name].read_bytes())
        else:
            self.answer(404, b"", "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body, error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def running_hub(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
        # Each is part of a path and a status, and answers one request.
        server.refusals = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
