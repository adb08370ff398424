"""A real HTTP server on loopback that misbehaves on request, and a guard against every other address."""

import re
import socket
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from loadstone.io import retries
from tests.io.file_server import LOOPBACK, LoopbackServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Range")))
        script = self.server.routes.get(self.path, [status(404)])
        answer = script.pop(0) if len(script) > 1 else script[0]
        answer(self)

    def head(self, code, headers):
        self.send_response(code)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Server(LoopbackServer):
    def __init__(self, tls=None):
        super().__init__((LOOPBACK, 0), Handler)
        self.routes, self.requests, self.closing = {}, [], threading.Event()
        self.url = f"{'https' if tls else 'http'}://{LOOPBACK}:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        super().__exit__(*error)

    def route(self, path, *answers):
        """Give these answers in turn, and the last one from then on. Returns the address."""
        self.routes[path] = list(answers)
        return self.url + path

    def ranges(self, path):
        return [asked for seen, asked in self.requests if seen == path]


def status(code, **headers):
    return lambda handler: handler.head(code, {"Content-Length": 0, **headers})


def body(content, *, ranges=True, length=True, cut=None, stall=False, headers=None):
    """Serve `content`. After `cut` bytes of an answer, hang up or `stall`."""

    def answer(handler):
        asked = re.fullmatch(r"bytes=(\d+)-", handler.headers.get("Range", "")) if ranges else None
        start = int(asked[1]) if asked else 0
        if asked and start >= len(content):
            return handler.head(416, {"Content-Range": f"bytes */{len(content)}"})
        sent = {"Content-Length": len(content) - start} if length else {}
        if asked:
            sent["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        handler.head(206 if asked else 200, sent | (headers or {}))
        handler.wfile.write(content[start:][:cut])
        if stall:
            handler.server.closing.wait()

    return answer


def silence(handler):
    handler.server.closing.wait()


def trickle(opening):
    """Send `opening`, and then a byte now and then for ever."""

    def answer(handler):
        handler.wfile.write(opening)
        while not handler.server.closing.wait(0.02):
            handler.wfile.write(b"x")

    return answer


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def refusing_url():
    """A port of our own on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind((LOOPBACK, 0))
        yield f"http://{LOOPBACK}:{reserved.getsockname()[1]}"


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, refusing_url):
    """Fail before any other host is looked up. Child processes get a mirror in place of the public hosts."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != LOOPBACK:
            pytest.fail(f"a test tried to reach {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("LOADSTONE_MIRRORS", refusing_url)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
