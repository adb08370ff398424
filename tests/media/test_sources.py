"""Images by URL, from a server on loopback."""

import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from loadstone import Limits
from loadstone.errors import DownloadError, LimitError, UsageError
from loadstone.media import read_image
from loadstone.media.images import decode_image, probe_image


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        file = io.BytesIO()
        Image.new("RGB", (5, 4), (1, 2, 3)).save(file, "PNG")
        self.send_response(404 if self.path == "/gone.png" else 200)
        self.send_header("Content-Length", str(file.tell()))
        self.end_headers()
        if self.path == "/stalls.png":
            self.server.finished.wait(30)
        else:
            self.wfile.write(file.getvalue())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.finished = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.finished.set()
        server.shutdown()


def test_nothing_is_fetched_unless_it_is_allowed(server):
    with pytest.raises(UsageError, match="allow_urls=True") as refusal:
        read_image(server.url.replace("http://", "HTTP://me:hunter2@") + "/a.png?token=hunter2")
    assert "/a.png" in str(refusal.value) and "hunter2" not in str(refusal.value)
    assert not server.requests


def test_an_allowed_url_is_fetched_once_for_both_probe_and_decode(server):
    info = probe_image(f"{server.url}/a.png", allow_urls=True)
    assert decode_image(probe_image(info)).tolist() == [[[1, 2, 3]] * 5] * 4
    assert server.requests == ["/a.png"]


@pytest.mark.parametrize(
    ("name", "limits", "error", "message"),
    [
        ("gone.png", Limits(), DownloadError, "404"),
        ("a.png", Limits(max_fetch_bytes=10), LimitError, "max_fetch_bytes"),
        ("stalls.png", Limits(max_fetch_seconds=0.3), LimitError, "max_fetch_seconds"),
    ],
)
def test_a_fetch_is_held_to_the_limits(server, name, limits, error, message):
    with pytest.raises(error, match=f"{name}.*{message}"):
        read_image(f"{server.url}/{name}", allow_urls=True, limits=limits)
