"""A web server for a folder, on loopback, with byte ranges. It counts what it sends.

It also answers Cloud Storage's JSON API, and the reads of S3 (by path) and of the Hugging Face Hub.
"""

import hashlib
import json
import os
import re
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

LOOPBACK = "127.0.0.1"
COMMIT = "c0" * 20


def _hash_of(path):
    return hashlib.sha1(str(path.stat().st_mtime_ns).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        time.sleep(self.server.delay)
        parts = urlsplit(self.path)
        path, self.query = unquote(parts.path), parse_qs(parts.query)
        if self.server.intercept(self):
            return
        if found := re.fullmatch(r"(/download)?/storage/v1/b/([^/]+)/o(?:/(.+))?", path):
            return self.cloud_storage(*found.groups())
        if found := re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/[^/]+/?(.*)", parts.path):
            return self.hub_tree(*map(unquote, found.groups()))
        if found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", parts.path):
            return self.hub_file(unquote("/".join(found.groups())))
        local = self.server.root / path.lstrip("/")
        if not local.is_dir():
            return self.file(local)
        if not path.endswith("/"):
            return self.answer(301, Location=quote(path + "/"))
        names = [quote(each.name) + "/" * each.is_dir() for each in local.iterdir()]
        page = "".join(f'<a href="{name}">{name}</a>' for name in ("../", "http://elsewhere/x", *names))
        self.answer(200 if self.server.lists else 404, page.encode(), **{"Content-Type": "text/html"})

    do_HEAD = do_GET

    def do_POST(self):
        """Cloud Storage's uploads: in one request, or resumable."""
        self.server.requests.append((self.path, self.headers))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(parts.query).items()}
        bucket = re.fullmatch(r"/upload/storage/v1/b/([^/]+)/o", parts.path)[1]
        if query.get("uploadType") == "resumable":
            session = urlencode({"name": json.loads(body)["name"], "upload_id": os.urandom(8).hex()})
            return self.answer(200, Location=f"{self.server.url}{parts.path}?{session}")
        if "upload_id" in query:
            body = self.server.uploads[self.path] = self.server.uploads.get(self.path, b"") + body
            if self.headers["Content-Range"].endswith("/*"):
                return self.answer(308, Range=f"bytes=0-{len(body) - 1}")
        target = self.server.root / bucket / query["name"]
        with self.server.writing:
            generation = str(target.stat().st_mtime_ns) if target.is_file() else "0"
            if query.get("ifGenerationMatch", generation) != generation:
                return self.answer(412)
            target.parent.mkdir(parents=True, exist_ok=True)
            (staged := self.server.root / ".upload").write_bytes(body)
            os.utime(staged, ns=(0, time.time_ns()))
            staged.replace(target)
            self.query = {}
            return self.cloud_storage(None, bucket, query["name"])

    def do_DELETE(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if found := re.fullmatch(r"/storage/v1/b/([^/]+)/o/(.+)", unquote(urlsplit(self.path).path)):
            if not (target := self.server.root.joinpath(*found.groups())).is_file():
                return self.answer(404)
            target.unlink()
        return self.answer(204 if found else 499)

    def answer(self, code, body=b"", **headers):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        return True

    def json(self, value):
        self.answer(200, json.dumps(value).encode(), **{"Content-Type": "application/json"})

    def file(self, path, *, most=None, cut=False, ranges=True):
        """Serve at `most` so many bytes of a range, and with `cut`, hang up halfway."""
        if not path.is_file():
            return self.answer(404)
        status = path.stat()
        size = status.st_size
        headers = {
            "ETag": f'"{status.st_mtime_ns}"',
            "Last-Modified": formatdate(status.st_mtime, usegmt=True),
        }
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if ranges else None
        start, end = (int(asked[1]), min(int(asked[2] or size) + 1, size)) if asked else (0, size)
        if asked and start >= size:
            return self.answer(416, **{"Content-Range": f"bytes */{size}"})
        if asked:
            end = min(end, start + (most or size))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self.answer(206 if asked else 200, **headers, **{"Content-Length": end - start})
        if self.command == "GET" and (count := (end - start) // (2 if cut else 1)):
            self.server.sent.append(count)
            with path.open("rb") as file:
                self.connection.sendfile(file, start, count)
        self.close_connection |= cut
        return True

    def cloud_storage(self, download, bucket, key):
        root = self.server.root / bucket

        def described(path):
            status = path.stat()
            name = path.relative_to(root).as_posix()
            fields = {
                "size": status.st_size,
                "generation": status.st_mtime_ns,
                "updated": "2026-01-01T00:00:00.000Z",
            }
            return {"bucket": bucket, "name": name, **fields}

        if key is None:
            prefix = self.query.get("prefix", [""])[0]
            inside = sorted((root / prefix).glob("*" if (is_flat := "delimiter" in self.query) else "**/*"))
            filled = [each for each in inside if is_flat and any(file.is_file() for file in each.rglob("*"))]
            folders = [f"{prefix}{each.name}/" for each in filled]
            items = [described(each) for each in inside if each.is_file()]
            return self.json({"kind": "storage#objects", "items": items, "prefixes": folders})
        found = described(root / key) if (root / key).is_file() else None
        if not found or self.query.get("generation") not in (None, [str(found["generation"])]):
            return self.answer(404)
        return self.file(root / key) if download else self.json(found)

    def hub_tree(self, repository, inside):
        root = self.server.root / repository
        if not (root / inside).is_dir():
            return self.answer(404, **{"X-Error-Code": "EntryNotFound" if root.is_dir() else "RepoNotFound"})
        self.json(
            [
                {
                    "type": "file" if each.is_file() else "directory",
                    "path": each.relative_to(root).as_posix(),
                    "size": each.stat().st_size,
                    "oid": _hash_of(each),
                }
                for each in (root / inside).glob("**/*" if "recursive" in self.query else "*")
            ]
        )

    def hub_file(self, path):
        if not (self.server.root / path).is_file():
            return self.answer(404, **{"X-Error-Code": "EntryNotFound"})
        target = f"{self.server.downloads_from}/{quote(path)}?Signature=hush-hush"
        self.answer(
            302,
            Location=target,
            **{"X-Repo-Commit": COMMIT, "X-Linked-ETag": f'"{_hash_of(self.server.root / path)}"'},
        )

    def log_message(self, *arguments):
        pass


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 64

    def server_bind(self):
        # The base class would look up the host's name.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def handle_error(self, request, address):
        """Clients hang up on purpose."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class FileServer(LoopbackServer):
    def __init__(self, root, delay=0.0):
        super().__init__((LOOPBACK, 0), Handler)
        self.root, self.delay = Path(root), delay
        self.url = self.downloads_from = f"http://{LOOPBACK}:{self.server_port}"
        self.requests, self.sent = [], []
        self.uploads, self.writing = {}, threading.Lock()
        self.lists = True
        self.intercept = lambda handler: False
        """Called first for each request. It gives True if it has answered."""
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def forget(self):
        self.requests.clear()
        self.sent.clear()
