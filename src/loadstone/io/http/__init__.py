"""HTTP with timeouts, retries and size caps. httpx is imported on the first request."""

from loadstone.io.http.fetch import fetch_bytes
from loadstone.io.http.resumable import download
from loadstone.io.retries import TransferError

__all__ = ["TransferError", "download", "fetch_bytes"]
