"""HTTP with timeouts, retries and size caps. httpx is imported on the first request."""

from loadstone.net.fetch import fetch_bytes
from loadstone.net.http import TransferError, shown_url
from loadstone.net.resumable import download

__all__ = ["TransferError", "download", "fetch_bytes", "shown_url"]
