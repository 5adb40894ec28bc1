"""Stands in for the Hugging Face hub on loopback, with one open dataset, one gated, and a model with revisions."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40
FILES = {"README.md": b"Sums.\n", "test.jsonl": b'{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n{"a": 5, "b": 6}\n'}
FILES["train.jsonl"] = FILES["test.jsonl"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        path = unquote(urlsplit(self.path).path)
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in FILES.items()
        ]
        if self.server.listing_status and path.startswith("/api/models"):
            self.reply(self.server.listing_status, b"")
        elif "/tests/trained" in path:
            self.serve_model(path.partition("/tests/trained/")[2].split("/"))
        elif "/tests/gated" in path:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif "/resolve/" in path and (content := FILES.get(path.rpartition("/")[2])):
            self.reply(200, content, {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'})
        elif path.endswith(("/tree/main", f"/tree/{COMMIT}")):
            self.reply(200, json.dumps(entries).encode())
        elif "/paths-info/" in path:
            asked = parse_qs(body).get("paths", [])
            self.reply(200, json.dumps([entry for entry in entries if entry["path"] in asked]).encode())
        elif path.startswith("/api/datasets/tests/sums") and "/tree/" not in path:
            info = {"id": "tests/sums", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            self.reply(200, json.dumps(info).encode())
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def serve_model(self, parts):
        """Each of the server's `revisions` is a folder, whose name is its branch."""
        commits = {hashlib.sha1(folder.name.encode()).hexdigest(): folder for folder in self.server.revisions}
        if parts == ["refs"]:
            branches = [
                {"name": folder.name, "ref": folder.name, "targetCommit": commit} for commit, folder in commits.items()
            ]
            return self.reply(200, json.dumps({"branches": branches, "tags": [], "converts": []}).encode())
        commit = next(commit for commit, folder in commits.items() if parts[1] in (commit, folder.name))
        if parts[0] == "revision":
            siblings = [{"rfilename": file.name} for file in commits[commit].iterdir()]
            return self.reply(200, json.dumps({"id": "tests/trained", "sha": commit, "siblings": siblings}).encode())
        if not (commits[commit] / parts[2]).exists():
            return self.reply(404, b"", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        content = (commits[commit] / parts[2]).read_bytes()
        return self.reply(200, content, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(user, revisions=()):
    """Points the user at the stand-in, which is unreachable once this ends."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.revisions, server.listing_status = revisions, None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        user.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(user.folder / "hf")}
        user.env.pop("HF_HUB_CACHE", None)
        try:
            yield server
        finally:
            server.shutdown()
