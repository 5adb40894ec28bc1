"""Runs a real S3 server on loopback, behind a relay that counts what is fetched and can break transfers."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from support.user import ROOT, wait_for

KEY, SECRET = "AKIAEVALSWEEPTESTS", "hunter2-of-the-bucket"


def find_rclone():
    return shutil.which("rclone") or shutil.which("rclone", path=ROOT / "build" / "rclone" / "bin")


def environment(port, folder):
    """Returns variables under which no S3 client reads this machine's files or asks another host."""
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": str(folder / "aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "aws-credentials"),
        "EVALSWEEP_CACHE": str(folder / "cache"),
    }


@contextlib.contextmanager
def serving(root, *flags):
    """Serves each folder in `root` as a bucket, and gives the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [find_rclone(), "serve", "s3", root, "--addr", f"127.0.0.1:{port}", "--auth-key", f"{KEY},{SECRET}"]
    with subprocess.Popen([*command, "--config", os.devnull, *flags], stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: server.poll() is not None or _listens(port))
            assert server.poll() is None
            yield port
        finally:
            server.kill()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # A client may drop a call whose answer it no longer needs.
            super().handle()

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Relay(Handler):
    """The server's `tamper` is given the name and content of each reply from an object, and returns what is sent."""

    def do_GET(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, self.body(), dict(self.headers))
            response = upstream.getresponse()
            sent = content = response.read()
        if "Range" in self.headers and response.status < 300:
            name = unquote(urlsplit(self.path).path).split("/", 2)[2]
            self.server.fetched[name] += len(content)
            sent = self.server.tamper(name, content)
        headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
        self.close_connection = len(sent) != len(content)
        self.reply(
            response.status, headers | ({} if self.command == "HEAD" else {"Content-Length": len(content)}), sent
        )

    do_HEAD = do_PUT = do_POST = do_GET


class GoogleStandIn(Handler):
    """Answers the calls of Google Cloud Storage's JSON API that list and read, from the server's `root`."""

    def do_GET(self):
        url = urlsplit(self.path)
        bucket, _, key = unquote(url.path).partition("/b/")[2].partition("/o")
        root, query = self.server.root / bucket, {name: values[0] for name, values in parse_qs(url.query).items()}
        if root.is_dir() and not key.strip("/"):
            folder = root / query.get("prefix", "")
            paths = sorted(folder.glob("*" if "delimiter" in query else "**/*"))
            items = [self.describe(root, path) for path in paths if path.is_file()]
            prefixes = [f"{path.relative_to(root)}/" for path in paths if path.is_dir() and "delimiter" in query]
            status, content = (
                200,
                json.dumps({"kind": "storage#objects", "items": items, "prefixes": prefixes}).encode(),
            )
        elif not (path := root / key.strip("/")).is_file():
            status, content = 404, b"{}"
        elif query.get("alt") == "media":
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, content = 206, path.read_bytes()[first : last + 1]
        else:
            status, content = 200, json.dumps(self.describe(root, path)).encode()
        self.reply(status, {"Content-Length": len(content)}, content)

    def describe(self, root, path):
        status = path.stat()
        fields = {"name": str(path.relative_to(root)), "size": str(status.st_size), "bucket": root.name}
        return fields | {"generation": str(status.st_mtime_ns), "updated": "2026-01-01T00:00:00.000Z"}


@contextlib.contextmanager
def listening(handler, **attributes):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def relaying(port):
    return listening(Relay, upstream=port, fetched=Counter(), tamper=lambda _, content: content)
