"""One GET request: redirects, proxies, certificates, and failures in plain words."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from loadstone.io.retries import TransferError, refusal
from loadstone.io.urls import without_secrets

if TYPE_CHECKING:
    import ssl

    import httpx

_SHORT_BODY = 4096
_MAX_REDIRECTS = 10
_CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def check_status(response: "httpx.Response", *accepted: int) -> None:
    if response.status_code not in accepted:
        raise refusal(response.status_code, response.reason_phrase[:60], response.headers)


def declared_length(response: "httpx.Response") -> int | None:
    length = response.headers.get("content-length", "")
    return int(length) if re.fullmatch(r"[0-9]{1,20}", length) else None


@lru_cache(maxsize=4)
def _tls_context(authorities: tuple[tuple[str, str], ...]) -> "ssl.SSLContext":
    """Trust what the variables name, or else both certifi's authorities and the system's."""
    import ssl

    import httpx

    if not authorities:
        context = httpx.create_ssl_context(trust_env=False)
        context.load_default_certs()
        return context
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for path, variable in authorities:
        try:
            if variable == "SSL_CERT_DIR" or os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        except OSError as error:
            raise TransferError(f"{variable} names {path}, which holds no certificates ({error})") from error
    return context


def new_client(timeout: float) -> "httpx.Client":
    import httpx

    authorities = {os.environ[name]: name for name in _CA_VARIABLES if os.environ.get(name)}
    context = _tls_context(tuple(authorities.items()))
    # Bodies are read raw, so that a cap counts what is kept and a hash is that of the published file.
    headers = {"Accept-Encoding": "identity", "User-Agent": "loadstone"}
    try:
        return httpx.Client(verify=context, timeout=timeout, headers=headers)
    except (ValueError, ImportError, httpx.InvalidURL) as error:
        raise TransferError(
            f"the proxy in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY cannot be used ({error})"
        ) from error


def _is_untrusted_certificate(error: BaseException | None) -> bool:
    import ssl

    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _explain(error: Exception, timeout: float) -> TransferError:
    from urllib.request import getproxies

    import httpx

    detail = str(error) or type(error).__name__
    if _is_untrusted_certificate(error):
        return TransferError(
            f"the server's certificate is not trusted ({detail}); behind a company proxy, "
            "set SSL_CERT_FILE to the company's CA bundle"
        )
    if isinstance(error, httpx.ProxyError):
        return TransferError(f"the proxy refused the request ({detail}); check HTTPS_PROXY and NO_PROXY")
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        proxied = "; a proxy is set, so check that too" if getproxies().keys() - {"no"} else ""
        return TransferError(f"no connection ({detail}){proxied}", passing=True)
    if isinstance(error, httpx.TimeoutException):
        return TransferError(f"timed out: the server sent nothing for {timeout:g} s", passing=True)
    if isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError):
        return TransferError(f"the transfer was cut off ({detail})", passing=True)
    return TransferError(f"the address cannot be used ({detail})")


def same_origin(first: "str | httpx.URL", second: "str | httpx.URL") -> bool:
    import httpx

    a, b = httpx.URL(first), httpx.URL(second)
    return (a.scheme, a.host, a.port) == (b.scheme, b.host, b.port)


def _follow(client: "httpx.Client", request: "httpx.Request", private: Mapping[str, str]) -> "httpx.Response":
    first = request.url
    history: list[httpx.Response] = []
    # httpx's own redirect loop reads each redirect's body, with no cap.
    for hop in range(_MAX_REDIRECTS + 1):
        if request.url.scheme not in ("http", "https"):
            leads = f"it redirects to {without_secrets(str(request.url))}, and " if hop else ""
            raise TransferError(f"{leads}only http and https addresses are fetched")
        if not 0 <= (request.url.port or 0) <= 0xFFFF:
            raise TransferError(f"the address cannot be used (there is no port {request.url.port})")
        for name, value in private.items():
            if same_origin(request.url, first):
                request.headers[name] = value
            else:
                request.headers.pop(name, None)
        response = client.send(request, stream=True)
        if response.next_request is None:
            response.history = history
            return response
        with closing(response):
            if (length := declared_length(response)) is not None and length <= _SHORT_BODY:
                list(response.iter_raw())  # a body that is read to its end keeps the connection open
        history.append(response)
        request = response.next_request
    raise TransferError(f"it redirects more than {_MAX_REDIRECTS} times")


@contextmanager
def get(
    url: str,
    *,
    method: str = "GET",
    timeout: float = 60.0,
    client: "httpx.Client | None" = None,
    headers: Mapping[str, str] | None = None,
    private_headers: Mapping[str, str] | None = None,
    on_connect: Callable[[Any], None] | None = None,
) -> Iterator["httpx.Response"]:
    """Yield the response with its body unread. `timeout` bounds each wait; `on_connect` gets each socket.

    A `client` keeps connections between requests, and has its own timeout. `private_headers`, such as a
    token, never follow a redirect to another server.
    """
    import httpx

    def trace(event: str, details: dict[str, Any]) -> None:
        if on_connect and event.endswith("connect_tcp.complete"):
            with suppress(OSError):
                on_connect(details["return_value"].get_extra_info("socket"))

    if not url.lower().startswith(("http://", "https://")):
        raise TransferError("only http and https addresses are fetched")
    try:
        with nullcontext(client) if client else new_client(timeout) as client:
            timeout = client.timeout.read or timeout
            request = client.build_request(method, url, headers=headers, extensions={"trace": trace})
            with closing(_follow(client, request, private_headers or {})) as response:
                yield response
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise _explain(error, timeout) from error
