"""The options of s3fs, the settings in pyarrow's URIs, and AWS profiles, as a botocore client."""

from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any
from urllib.parse import parse_qsl, unquote

from loadstone.errors import UsageError
from loadstone.extras import require
from loadstone.io.urls import without_secrets

_OF_THE_CLIENT = {
    **{name: name for name in ("endpoint_url", "use_ssl")},
    **dict.fromkeys(("username", "key"), "aws_access_key_id"),
    **dict.fromkeys(("password", "secret"), "aws_secret_access_key"),
    "token": "aws_session_token",
}
_NESTED = ("client_kwargs", "config_kwargs", "s3_additional_kwargs")
_OTHERS = ("profile", "anon", "requester_pays", "timeout", *_NESTED)
# These tune the buffers and caches of s3fs, which is not used.
_TUNING = """asynchronous cache_regions default_block_size default_cache_type default_fill_cache
    fixed_upload_size listings_expiry_time local_expiry_check loop max_concurrency max_paths
    skip_instance_cache use_listings_cache version_aware"""


def _in_uri(uri: str, path: str) -> dict[str, Any]:
    settings: dict[str, Any] = dict(parse_qsl(uri.partition("?")[2]))
    key, _, secret = uri.partition("://")[2].rpartition(f"@{path}")[0].partition(":")
    endpoint, scheme = settings.pop("endpoint_override", ""), settings.pop("scheme", "https")
    verifies = settings.get("tls_verify_certificates", "true").lower() not in ("false", "0")
    verify = verifies and (settings.get("tls_ca_file_path") or settings.get("tls_ca_dir_path"))
    client = {"region_name": settings.pop("region", None), "verify": verify}
    if unknown := [name for name in settings if not name.startswith(("allow_", "tls_", "smart_"))]:
        raise UsageError(f"s3://{path}: an s3:// URI has no setting {unknown[0]}. Check it.")
    endpoint = endpoint if "://" in endpoint or not endpoint else f"{scheme}://{endpoint}"
    return {"endpoint_url": endpoint, "key": unquote(key), "secret": unquote(secret), "client_kwargs": client}


def read_options(uri: str, given: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The bucket and key, and the options with all that the client takes under `client_kwargs`."""
    plain = without_secrets(uri)
    has_settings = "?" in uri or plain != uri.partition("#")[0]
    path = (plain if has_settings else uri).partition("://")[2]
    # fsspec has defaults of its own, from variables such as FSSPEC_S3_ENDPOINT_URL and from its files.
    defaults = require("fsspec.config", "Using s3://").conf.get("s3", {}) if find_spec("fsspec") else {}
    options = {**defaults, **(_in_uri(uri, path) if has_settings else given)}
    if unknown := sorted(options.keys() - {*_OF_THE_CLIENT, *_OTHERS, *_TUNING.split()}):
        raise UsageError(
            f"s3:// has no storage option {unknown[0]}. Choose from {', '.join([*_OF_THE_CLIENT, *_OTHERS])}."
        )
    named = {
        ours: value for name, ours in _OF_THE_CLIENT.items() if (value := options.get(name)) not in (None, "")
    }
    payer = {"RequestPayer": "requester"} if options.get("requester_pays") else {}
    options["client_kwargs"] = named | dict(options.get("client_kwargs") or {})
    options["s3_additional_kwargs"] = payer | dict(options.get("s3_additional_kwargs") or {})
    # As in pyarrow, which takes no options, and reads escapes.
    return unquote(path) if has_settings or not given else path, options


@cache
def _descriptions() -> Any:
    """Reading botocore's description of S3 is most of the time that a client takes to start."""
    return require("botocore.loaders", "Using s3://").create_loader()


def connect(options: Mapping[str, Any]) -> Any:
    session = require("botocore.session", "Using s3://").Session(profile=options.get("profile"))
    session.register_component("data_loader", _descriptions())
    timeout = float(options.get("timeout", 60))
    config = {
        "max_pool_connections": 64,
        "connect_timeout": timeout,
        "read_timeout": timeout,
        "retries": {"total_max_attempts": 1},
        # Many other services refuse the checksums that botocore adds by default.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
        **(options.get("config_kwargs") or {}),
    }
    config["s3"] = {"payload_signing_enabled": False, **config.get("s3", {})}
    has_key = "aws_access_key_id" in options["client_kwargs"]
    # Without credentials, a public bucket can still be read.
    if options.get("anon") or not (has_key or session.get_credentials()):
        config["signature_version"] = require("botocore", "Using s3://").UNSIGNED
    config = require("botocore.config", "Using s3://").Config(**config)
    return session.create_client("s3", config=config, **options["client_kwargs"])
