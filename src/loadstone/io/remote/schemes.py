"""Which store serves a URI."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from loadstone.errors import UsageError
from loadstone.io.remote.filesystems import FsspecStore, GcsStore
from loadstone.io.remote.hub import HubStore
from loadstone.io.remote.s3 import S3Store
from loadstone.io.remote.store import RemoteStore
from loadstone.io.remote.web import WebStore

_STORES: dict[str, Callable[[str, Mapping[str, Any]], RemoteStore]] = {
    "hf": HubStore,
    **dict.fromkeys(("http", "https"), WebStore),
    **dict.fromkeys(("s3", "s3a"), S3Store),
    **dict.fromkeys(("gs", "gcs"), GcsStore),
}


def store_for(uri: str, scheme: str, options: Mapping[str, Any]) -> RemoteStore:
    # For a call that reaches two services, options can stand under a scheme's name: {"s3": {...}}.
    by_scheme = {key: value for key, value in options.items() if key in (*_STORES, scheme)}
    options = {key: value for key, value in options.items() if key not in by_scheme}
    if not isinstance(own := by_scheme.get(scheme, {}), Mapping):
        raise UsageError(f"The storage option {scheme} must be a dict of the options for {scheme}://.")
    options |= own
    if scheme not in _STORES or uri.startswith("hf://buckets/"):
        return FsspecStore(uri, options, by_pyarrow=not options)
    # Only pyarrow reads settings and escapes in a gs:// URI. It also stands in where gcsfs is missing.
    if _STORES[scheme] is GcsStore:
        stands_in = "%" in uri or (not find_spec("gcsfs") and find_spec("pyarrow"))
        if "?" in uri or "@" in uri.split("/")[2] or (stands_in and not options):
            return FsspecStore(uri, {}, by_pyarrow=True)
    return _STORES[scheme](uri, options)
