"""S3, and the services that speak its protocol, through botocore."""

import errno
import io
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from functools import partial
from hashlib import md5
from typing import Any

from loadstone.errors import LimitError, LoadstoneError
from loadstone.extras import require
from loadstone.io.remote.s3_options import connect, read_options
from loadstone.io.remote.store import Answer, MissingRootError, RemoteStore, byte_range, served
from loadstone.io.retries import TransferError, refusal, retrying
from loadstone.io.store import ABSENT, ANY, FOLDER, Listing
from loadstone.io.threads import each, in_background
from loadstone.io.versions import Stat
from loadstone.limits import MIB

_PART_BYTES = 16 * MIB
_MAX_PARTS = 10_000
_MAX_COPY_BYTES = 5 << 30
_PARTS_AT_ONCE = 4
_BUCKET = re.compile(r"(arn:[^/]*:accesspoint/[^/]+|[^/]*)/?(.*)", re.DOTALL)


def _stat(fields: Mapping[str, Any], size: int) -> Stat:
    # In whole seconds, since only a listing has more.
    changed = int(fields["LastModified"].timestamp()) if "LastModified" in fields else 0
    return Stat(size, changed * 10**9, fields.get("ETag", "").strip('"') or str(changed))


@contextmanager
def _translated(bucket: str = "") -> Iterator[None]:
    kinds = require("botocore.exceptions", "Using s3://")
    try:
        yield
    except kinds.ClientError as error:
        answer, details = error.response.get("ResponseMetadata", {}), error.response.get("Error", {})
        status, code = answer.get("HTTPStatusCode", 0), details.get("Code", "")
        cause = f"{code}: {details.get('Message', '')}".removeprefix(f"{status}: ")
        if status in (401, 403) or re.search(r"Token|Authorization", code):
            raise PermissionError(errno.EACCES, cause) from None
        if code == "NoSuchBucket":
            raise MissingRootError(f"s3://{bucket}: there is no such bucket. Check its name.") from None
        if status == 404:
            raise FileNotFoundError(errno.ENOENT, cause) from None
        ours = refusal(status, cause, answer.get("HTTPHeaders", {}))
        # S3 asks for another try after two conditional writes have met, and after an upload has idled.
        ours.passing |= status in (200, 409) or code in ("RequestTimeout", "IncompleteBody")
        raise ours from None
    except (kinds.ConnectionError, kinds.HTTPClientError, kinds.IncompleteReadError) as error:
        raise TransferError(str(error), passing="CERTIFICATE" not in str(error)) from None


class S3Store(RemoteStore):
    is_conditional = True
    access_advice = (
        "Check your AWS credentials: AWS_PROFILE, AWS_ACCESS_KEY_ID, or the storage options key and secret."
    )

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        self._path, options = read_options(uri.strip(), options)
        super().__init__(uri, options)
        self.address = ("s3", options["client_kwargs"].get("endpoint_url"))

    def _connect(self) -> Any:
        return connect(self._options)

    def given_path(self) -> str:
        return self._path.rstrip("/")

    def _once(self, method: str, path: str, **given: Any) -> Any:
        """`given` beside the bucket, the key or prefix, and those of the caller's arguments that apply."""
        client, (bucket, key) = self.client, _BUCKET.findall(path)[0]
        operation = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        usual = {**self._options["s3_additional_kwargs"], "Bucket": bucket, "Key": key, "Prefix": key}
        fitting = {name: value for name, value in usual.items() if name in operation.input_shape.members}
        with _translated(bucket):
            return getattr(client, method)(**fitting | given)

    def call(self, method: str, path: str, **given: Any) -> Any:
        return retrying(partial(self._once, method, path, **given))

    def stat(self, path: str) -> Stat | None:
        with suppress(FileNotFoundError):
            if _BUCKET.findall(path)[0][1]:
                return _stat(head := self.call("head_object", path), head["ContentLength"])
        return None

    def _pages(self, path: str, **given: Any) -> Iterator[Listing]:
        start = len(_BUCKET.findall(f"{path}/")[0][1])
        with suppress(FileNotFoundError):
            while True:
                page = self.call("list_objects_v2", f"{path}/", **given)
                files = {item["Key"][start:]: _stat(item, item["Size"]) for item in page.get("Contents", ())}
                yield {
                    **{item["Prefix"][start:-1]: FOLDER for item in page.get("CommonPrefixes", ())},
                    **files,
                }
                if not page.get("IsTruncated"):
                    return
                given["ContinuationToken"] = page["NextContinuationToken"]

    def is_folder(self, path: str) -> bool:
        # A file is asked for first, which needs no right to list.
        return not self.stat(path) and any(page or "/" not in path for page in self._pages(path, MaxKeys=1))

    def list(self, path: str) -> Listing:
        return {name: stat for page in self._pages(path, Delimiter="/") for name, stat in page.items()}

    def walk(self, path: str, depth: int = 0) -> Listing:
        return {name: stat for page in self._pages(path) for name, stat in page.items()}

    @contextmanager
    def _get(self, path: str, offset: int, end: float, pin: Stat | None) -> Iterator[Answer]:
        try:
            answer = self._once("get_object", path, Range=byte_range(offset, end))
        except TransferError as error:
            if error.status != 416:  # even the first byte of an empty object is out of range
                raise
            yield Answer(_stat(head := self._once("head_object", path), head["ContentLength"]), 0, iter(()))
            return

        def chunks() -> Iterator[bytes]:
            with _translated():
                yield from answer["Body"].iter_chunks(MIB)

        with closing(answer["Body"]):
            span = answer.get("ContentRange") if answer["ContentLength"] else None
            start, size = served(span) if span else (None, answer["ContentLength"])
            yield Answer(_stat(answer, size), start, chunks())

    def put(self, path: str, content: bytes, expect: str) -> str:
        if expect == ANY and len(content) <= _PART_BYTES:
            return str(self.call("put_object", path, Body=bytearray(content)).get("ETag", "").strip('"'))
        if expect != ANY and self.is_conditional and (version := self._put_if(path, content, expect)):
            return version
        return super().put(path, content, expect)

    def _put_if(self, path: str, content: bytes, expect: str) -> str | None:
        """None from a service that has no conditional writes, such as Backblaze B2."""
        condition = {"IfNoneMatch": "*"} if expect == ABSENT else {"IfMatch": f'"{expect}"'}
        failures: list[int] = []

        def once() -> str | None:
            try:
                answer = self._once("put_object", path, Body=bytearray(content), **condition)
                return str(answer.get("ETag", "").strip('"') or (self.stat(path) or Stat(0)).version)
            except FileNotFoundError:
                raise (FileNotFoundError if expect == ABSENT else FileExistsError) from None
            except TransferError as error:
                if error.status == 501 or (error.status == 400 and not error.passing):
                    self.is_conditional = False
                    return None
                if error.status != 412:
                    failures.append(error.status)
                    raise
            if set(failures) - {409}:  # an earlier try may have been stored, with only its answer lost
                stat, *chunks = self.read(path, path, 0, len(content) + 1, None)
                if b"".join(chunks) == content:
                    return str(stat.version)
            raise FileExistsError

        return retrying(once)

    @contextmanager
    def create(self, path: str, size: int | None) -> Iterator[Any]:
        upload = _Upload(self, path, max(_PART_BYTES, -(-(size or 0) // (_MAX_PARTS * MIB)) * MIB))
        try:
            yield upload
            upload.complete()
        except BaseException:
            upload.abort()
            raise

    def delete(self, paths: Sequence[str]) -> None:
        # One by one, since services disagree on the checksum that a request for several needs.
        each(partial(self._if_there, "delete_object"), paths)

    def _if_there(self, method: str, path: str, **given: Any) -> None:
        with suppress(FileNotFoundError):
            self.call(method, path, **given)

    def delete_tree(self, path: str) -> None:
        super().delete_tree(path)
        # The parts of a killed upload are in no listing, and are billed. Not everybody may abort them.
        with suppress(OSError, TransferError):
            for found in self._once("list_multipart_uploads", f"{path}/").get("Uploads", ()):
                self._if_there("abort_multipart_upload", path, Key=found["Key"], UploadId=found["UploadId"])

    def move(self, path: str, name: str, target: str) -> None:
        if (stat := self.stat(path)) and stat.size > _MAX_COPY_BYTES:
            return super().move(path, name, target)
        bucket, key = _BUCKET.findall(path)[0]
        self.call("copy_object", target, CopySource={"Bucket": bucket, "Key": key})
        self.delete([path])


class _Upload(io.RawIOBase):
    """Sends parts side by side, all of one size, as Cloudflare R2 demands. It is invisible until complete."""

    def __init__(self, store: S3Store, path: str, part_bytes: int) -> None:
        self._call, self._path, self._part_bytes = partial(store.call, path=path), path, part_bytes
        self._pending, self._id = bytearray(), ""
        self._sent: list[Future[Any]] = []
        self._running: deque[Future[Any]] = deque()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return len(self._sent) * self._part_bytes + len(self._pending)

    def write(self, content: Any) -> int:
        rest = whole = memoryview(content).cast("B") if len(content) else memoryview(b"")
        while rest:
            if len(self._pending) == self._part_bytes:
                self._send()
            room = self._part_bytes - len(self._pending)
            self._pending += rest[:room]
            rest = rest[room:]
        return len(whole)

    def _send(self) -> None:
        if len(self._sent) == _MAX_PARTS:
            raise LimitError(f"s3://{self._path}: it has over {self.tell():,} bytes. Write it in shards.")
        self._id = self._id or self._call("create_multipart_upload")["UploadId"]
        if len(self._running) == _PARTS_AT_ONCE:
            self._running.popleft().result()
        part = {"UploadId": self._id, "PartNumber": len(self._sent) + 1, "Body": self._pending}
        self._sent.append(in_background(partial(self._call, "upload_part", **part)))
        self._running.append(self._sent[-1])
        self._pending = bytearray()

    def flush(self) -> None:
        while self._running:
            self._running.popleft().result()

    def complete(self) -> None:
        if not self._sent:
            self._call("put_object", Body=self._pending)
            return
        self._send()
        parts = [{"PartNumber": n, "ETag": sent.result()["ETag"]} for n, sent in enumerate(self._sent, 1)]
        try:
            self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})
        except FileNotFoundError:  # an earlier try may have completed it, with only its answer lost
            hashes = bytes.fromhex("".join(part["ETag"].strip('"') for part in parts))
            if not self._call("head_object")["ETag"].startswith(
                f'"{md5(hashes, usedforsecurity=False).hexdigest()}-'
            ):
                raise

    def abort(self) -> None:
        wait(self._running)
        self._running.clear()
        with suppress(OSError, LoadstoneError):
            if self._id:
                self._call("abort_multipart_upload", UploadId=self._id)
