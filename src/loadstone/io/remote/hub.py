"""A repository on the Hugging Face Hub: hf://[datasets/]OWNER/NAME[@REVISION]/PATH."""

import errno
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from loadstone.errors import UsageError
from loadstone.extras import require
from loadstone.io.remote.store import MissingRootError
from loadstone.io.remote.web import WebStore
from loadstone.io.retries import retrying
from loadstone.io.store import FOLDER, Listing
from loadstone.io.versions import Stat, replaced

if TYPE_CHECKING:
    from httpx import Response

_URI = re.compile(
    r"hf://(?:(?P<kind>model|dataset|space)s/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/\w+|[^/]+))?(?:/(?P<path>.*))?",
    re.IGNORECASE,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def _hub(module: str = "") -> Any:
    return require(f"huggingface_hub{module}", "Using hf://")


def _stat(size: int, content_hash: str) -> Stat:
    """The Hub lists no times. A file's hash also changes with its content, and is the same wherever asked."""
    found = re.search(r"[0-9a-f]{15}", content_hash)
    return Stat(size, int(found[0], 16) if found else 0, content_hash.removeprefix("W/").strip('"'))


class HubStore(WebStore):
    """Every file comes from the commit that the first one came from, in every copy of the store."""

    option_names = ("token", "endpoint", "timeout")
    access_advice = (
        "Check the name. For a private or gated repository, get access on its page, "
        "and run `hf auth login` or set HF_TOKEN."
    )

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        super().__init__(uri, options)
        if not (found := _URI.fullmatch(self._uri)):
            raise UsageError("A file on the Hub is written hf://OWNER/NAME/PATH, with @REVISION after NAME.")
        if _hub(".constants").HF_HUB_OFFLINE:
            raise UsageError("hf:// needs the network, and HF_HUB_OFFLINE is set. Give a local path.")
        self._endpoint = (options.get("endpoint") or _hub(".constants").ENDPOINT).rstrip("/")
        self._kind = (found["kind"] or "model").lower()
        self._repository = found["repository"]
        self._revision = unquote(found["revision"] or "main")
        self._root = f"{self._kind}s/{self._repository}@{found['revision'] or 'main'}"
        self._path = f"{self._root}/{found['path'] or ''}".rstrip("/")
        self.address = ("hf", self._endpoint)

    def given_path(self) -> str:
        return self._path

    def _inside(self, path: str) -> str:
        if not f"{path}/".startswith(f"{self._root}/"):
            raise FileNotFoundError(errno.ENOENT, "it is outside the repository")
        return path[len(self._root) + 1 :]

    def _url(self, path: str) -> str:
        where = {"repo_type": self._kind, "revision": self._revision, "endpoint": self._endpoint}
        return str(_hub().hf_hub_url(self._repository, self._inside(path), **where))

    def _headers(self) -> dict[str, str]:
        return dict(
            _hub(".utils").build_hf_headers(token=self._options.get("token"), library_name="loadstone")
        )

    def _check(self, response: "Response") -> None:
        if (code := response.headers.get("x-error-code")) == "RevisionNotFound":
            raise MissingRootError(f"hf://{self._repository}: it has no revision {self._revision}. Check it.")
        if code == "RepoNotFound":
            raise PermissionError(errno.EACCES, "there is no such repository, or it is not yours")
        super()._check(response)
        commits = (hop.headers.get("x-repo-commit", "") for hop in (*response.history, response))
        self._revision = next(filter(_COMMIT.fullmatch, [self._revision, *commits]), self._revision)

    def _stat_of(self, path: str, response: "Response", stat: Stat) -> Stat:
        hashes = (hop.headers.get("x-linked-etag") for hop in (*response.history, response))
        return _stat(stat.size, next(filter(None, hashes), stat.version))

    def _is_given_folder(self, path: str) -> bool:
        return path == self._root

    def is_folder(self, path: str) -> bool:
        return path == self._root or (not self.stat(path) and bool(self.list(path)))

    def list(self, path: str) -> Listing:
        return self._tree(path, "")

    def walk(self, path: str, depth: int = 0) -> Listing:
        return {
            name: stat for name, stat in self._tree(path, "?recursive=true").items() if stat is not FOLDER
        }

    def _tree(self, path: str, query: str) -> Listing:
        """Not through `HfApi`, whose requests have neither our timeout nor our retries."""
        found: Listing = {}
        tree = f"{self._endpoint}/api/{self._kind}s/{self._repository}/tree/{quote(self._revision, safe='')}"
        try:
            inside = f"{self._inside(path)}/".lstrip("/")
            url = f"{tree}/{quote(inside)}".rstrip("/") + query
            while url:
                page, response = retrying(partial(self._page, url, tree, ""))
                for item in json.loads(page):
                    stat = _stat(item.get("size", 0), (item.get("lfs") or item).get("oid", ""))
                    found[item["path"].removeprefix(inside)] = stat if item["type"] == "file" else FOLDER
                url = response.links.get("next", {}).get("url", "")
        except FileNotFoundError:
            if found:
                raise replaced(f"hf://{path}") from None
        # A listing does not say its commit, and a file does. Workers may get the store before any is read.
        if not _COMMIT.fullmatch(self._revision):
            with suppress(StopIteration, PermissionError):
                self.stat(f"{path}/{next(name for name, stat in found.items() if stat is not FOLDER)}")
        return found
