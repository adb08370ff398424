"""A real S3-compatible server on loopback, and a proxy that delays, counts and disturbs its requests."""

import http.client
import os
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple

from tests.io.file_server import LOOPBACK, LoopbackServer

KEY, SECRET = "testing", "hush-hush"
# .ci/run installs it here, from conda-forge.
MINIO = shutil.which("minio") or shutil.which("minio", path=Path.home() / ".cache/loadstone-test/minio/bin")


def s3_options(endpoint):
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}


def new_bucket(endpoint):
    from botocore.session import Session

    name = f"b{uuid.uuid4().hex[:12]}"
    credentials = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    Session().create_client("s3", "us-east-1", endpoint_url=endpoint, **credentials).create_bucket(
        Bucket=name
    )
    return name


class S3Server:
    """MinIO, with its data under `folder`. It ends with the process that started it."""

    def __init__(self, folder):
        with socket.socket() as free:
            free.bind((LOOPBACK, 0))
            port = free.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{port}"
        os.makedirs(folder, exist_ok=True)
        settings = {
            "ROOT_USER": KEY,
            "ROOT_PASSWORD": SECRET,
            "BROWSER": "off",
            "UPDATE": "off",
            "CI_CD": "on",
        }
        environment = {"HOME": str(folder), **{f"MINIO_{name}": value for name, value in settings.items()}}
        command = [
            MINIO,
            "server",
            "--quiet",
            "--address",
            f"{LOOPBACK}:{port}",
            os.path.join(folder, "data"),
        ]
        if guard := shutil.which("setpriv"):
            command = [guard, "--pdeathsig", "KILL", *command]
        self._process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        while not self._is_ready(port):
            assert self._process.poll() is None, "minio has ended"
            time.sleep(0.05)

    def _is_ready(self, port):
        with suppress(OSError):
            connection = http.client.HTTPConnection(LOOPBACK, port)
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()


class Request(NamedTuple):
    method: str
    path: str
    headers: http.client.HTTPMessage
    size: int


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection(self.server.target)

    def finish(self):
        self.upstream.close()
        super().finish()

    def forward(self):
        proxy = self.server
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(body) < size:
            return
        proxy.requests.append(request := Request(self.command, self.path, self.headers, size))
        proxy.received.append(size)
        time.sleep(proxy.delay)
        if isinstance(fault := proxy.intercept(request), int) and fault:
            return self.answer(fault, [("Content-Length", 0)])
        self.upstream.request(self.command, self.path, body or None, dict(self.headers))
        answer = self.upstream.getresponse()
        if fault == "lose the answer":
            self.close_connection = True
            return
        headers = [pair for pair in answer.getheaders() if pair[0].lower() != "transfer-encoding"]
        content = answer.read() if answer.chunked else b""
        self.answer(answer.status, headers + [("Content-Length", len(content))] * bool(answer.chunked))
        while content := content or answer.read(1 << 20):
            proxy.sent.append(len(content))
            self.wfile.write(content)
            content = b""

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Proxy(LoopbackServer):
    """`requests` lists each `Request`. `sent` and `received` list the sizes of bodies, as the server sees it.

    `intercept` gets each request first. It can give a status to answer with, or "lose the answer".
    """

    def __init__(self, target, delay=0.0):
        super().__init__((LOOPBACK, 0), _Forwarder)
        self.target, self.delay = target.removeprefix("http://"), delay
        self.url = f"http://{LOOPBACK}:{self.server_port}"
        self.requests, self.sent, self.received = [], [], []
        self.intercept = lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def forget(self):
        for counted in (self.requests, self.sent, self.received):
            counted.clear()
