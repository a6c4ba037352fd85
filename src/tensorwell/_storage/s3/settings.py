"""A URL, its `storage_options` and the `AWS_*` variables, checked and merged."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from tensorwell._storage.s3 import credentials
from tensorwell._util.arguments import parse_size, suggest, whole_number
from tensorwell.errors import SchemaError

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")
_ENDPOINT = re.compile(
    r"https?://(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?(?:/[\w./~-]*)?", re.ASCII
)
_NUMERIC_HOST = re.compile(r"\[|[0-9.]+(?:[:/]|$)")
_LONGEST_PREFIX = 900
_LONGEST_SECONDS = 86_400


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise SchemaError(f"{name} is a {type(value).__name__}; give a str.")
    return os.fsdecode(value)


def _flag(value: Any, name: str) -> bool:
    word = str(value).lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise SchemaError(f"{name} is {value!r:.20}; give true or false.")
    return word in ("true", "1", "yes", "on")


def _payer(value: Any, name: str) -> bool:
    return str(value).lower() == "requester" or _flag(value, name)


def _only(allowed: str, remedy: str) -> Callable[[Any, str], None]:
    """For another client's option, which is accepted where it asks for what is done anyway."""

    def check(value: Any, name: str) -> None:
        if str(value).lower() != allowed:
            raise SchemaError(f"{name} cannot be {value!r:.20}; {remedy}.")

    return check


def _seconds(value: Any, name: str) -> float:
    try:
        if isinstance(value, timedelta):
            value = value.total_seconds()
        seconds = float(value.removesuffix("s") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 <= seconds <= _LONGEST_SECONDS or (name == "timeout" and not seconds):
        raise SchemaError(f"{name} is {value!r:.20}; give a positive number of seconds, to a day.")
    return seconds


def _function(value: Any, name: str) -> Any:
    if not callable(value):
        raise SchemaError(f"{name} is a {type(value).__name__}; give a function that returns keys.")
    return value


def _endpoint(value: Any, name: str) -> str:
    found = _ENDPOINT.fullmatch(endpoint := _text(value, name).strip().rstrip("/"))
    if not found or int(found[1] or 0) >= 2**16:
        shown = "" if re.search("[@?]", endpoint) else f" {endpoint!r:.200},"
        raise SchemaError(
            f"{name} is{shown} not a server's address; give one like 'https://host:9000', with no "
            "credentials in it."
        )
    return endpoint


def _region(value: Any, name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", region := _text(value, name).strip(), re.ASCII):
        raise SchemaError(f"{name} is {region!r:.80}; give a region such as 'us-east-1'.")
    return region


PASSED_ON: dict[str, Callable[[Any, str], Any]] = {
    "checksum_algorithm": _text,
    "disable_bulk_delete": _flag,
    "region": _region,
    "request_payer": _payer,
    "s3_express": _flag,
    "server_side_encryption": _text,
    "skip_signature": _flag,
    "sse_bucket_key_enabled": _flag,
    "sse_customer_key_base64": _text,
    "sse_kms_key_id": _text,
    "unsigned_payload": _flag,
    "virtual_hosted_style_request": _flag,
}
"""The options that obstore's `S3Store` takes as they are."""
_CHECKS = PASSED_ON | {
    "access_key_id": _text,
    "allow_http": _flag,
    "ca_bundle": _text,
    "cache_dir": lambda value, name: os.path.abspath(os.path.expanduser(_text(value, name))),
    "cache_size": lambda value, name: parse_size(value, name, least=0),
    "concurrency": lambda value, name: whole_number(value, name, least=1, most=1024),
    "conditional_put": _only("etag", "leave it out, as commits always use If-None-Match"),
    "credential_provider": _function,
    "endpoint": _endpoint,
    "instance_role": _flag,
    "profile": _text,
    "proxy_url": _text,
    "retry_seconds": _seconds,
    "secret_access_key": _text,
    "session_token": _text,
    "timeout": _seconds,
    "verify": _only(
        "true", "certificates are always checked, so name their authority in ca_bundle"
    ),
    credentials.REFERENCE: _text,
}
# As boto3, s3fs and obstore spell them, after any "aws_".
_ALIASES = {
    "anon": "skip_signature",
    "default_region": "region",
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "key": "access_key_id",
    "profile_name": "profile",
    "region_name": "region",
    "requester_pays": "request_payer",
    "secret": "secret_access_key",
    "token": "session_token",
}
_NESTED = ("client_kwargs", "client_options", "config")
# These say which server is meant, so they travel to other processes as they were found here.
_SERVER_VARIABLES = {
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "allow_http": ("AWS_ALLOW_HTTP",),
    "request_payer": ("AWS_REQUEST_PAYER",),
    "virtual_hosted_style_request": ("AWS_VIRTUAL_HOSTED_STYLE_REQUEST",),
}
_MACHINE_VARIABLES = {
    "ca_bundle": ("AWS_CA_BUNDLE",),
    "cache_dir": ("TENSORWELL_CACHE_DIR",),
    "cache_size": ("TENSORWELL_CACHE_SIZE",),
    "proxy_url": ("AWS_PROXY_URL",),
}
_DEFAULTS = {"cache_size": 10**10, "concurrency": 32, "retry_seconds": 15.0, "timeout": 8.0}


def is_s3_url(location: str) -> bool:
    return location[:6].lower().startswith(("s3://", "s3a://"))


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key, which is taken as it is written, with no percent escapes."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if ":" in bucket or "@" in bucket:
        raise SchemaError(
            "An s3:// URL starts with a bucket, not with credentials or a host; give those in "
            "storage_options or the AWS_* variables."
        )
    if not _BUCKET.fullmatch(bucket):
        raise SchemaError(f"{url!r:.200} names no bucket; give a URL like 's3://bucket/prefix'.")
    key = key.strip("/")
    odd = key and not {"", ".", ".."}.isdisjoint(key.split("/"))
    if odd or not key.isprintable() or len(key.encode()) > _LONGEST_PREFIX:
        raise SchemaError(
            f"{url!r:.200} cannot be a key; give at most {_LONGEST_PREFIX} printable bytes, with "
            "no part that is empty, '.' or '..'."
        )
    return bucket, key


def _flattened(options: Any, nested: bool = False) -> Iterator[tuple[str, Any]]:
    if not isinstance(options, Mapping):
        raise SchemaError(f"storage_options holds a {type(options).__name__}; give a dict.")
    for written, value in options.items():
        name = str(written).lower().removeprefix("aws_")
        if name in _NESTED and not nested:
            yield from _flattened(value or {}, nested=True)
        elif (name := _ALIASES.get(name, name)) not in _CHECKS:
            raise SchemaError(
                f"There is no storage option {written!r:.40}; {suggest(name, _CHECKS)}"
            )
        elif value is not None and (checked := _CHECKS[name](value, name)) is not None:
            yield name, checked


def _from_variables(table: Mapping[str, tuple[str, ...]], given: Mapping[str, Any]) -> Any:
    found = {}
    for name, variables in table.items():
        if name not in given and (variable := next(filter(os.environ.get, variables), None)):
            found[name] = _CHECKS[name](os.environ[variable], variable)
    return found


class Settings:
    """Holds secrets, so it cannot be pickled, and its `repr` shows nothing."""

    def __init__(self, url: str, storage_options: Any) -> None:
        self.bucket, self.key = split_url(url)
        self.location = f"s3://{self.bucket}/{self.key}".rstrip("/")
        given = dict(_flattened({} if storage_options is None else storage_options))
        if credentials.REFERENCE in given:
            given = credentials.secrets_of(given[credentials.REFERENCE]) | given
        given |= _from_variables(_SERVER_VARIABLES, given)
        defaults = getattr(given.get("credential_provider"), "config", None)
        if isinstance(defaults, Mapping) and (region := defaults.get("region")):
            given.setdefault("region", _region(region, "The credential_provider's region"))
        if "region" not in given or "endpoint" not in given:
            profile = credentials.read_profile(given.get("profile"))
            if "region" not in given:
                region = profile.get("region", "us-east-1")
                given["region"] = _region(region, "The profile's region")
            if "endpoint" not in given and "endpoint_url" in profile:
                given["endpoint"] = _endpoint(profile["endpoint_url"], "The profile's endpoint_url")
        if "access_key_id" not in given and "credential_provider" not in given:
            given |= _from_variables({"skip_signature": ("AWS_SKIP_SIGNATURE",)}, given)
        self._given = given
        self.options = _DEFAULTS | _from_variables(_MACHINE_VARIABLES, given) | given
        self.server: str = given.get("endpoint", f"Amazon S3 in {given['region']}")
        if self.server.startswith("http://") and not given.get("allow_http"):
            raise SchemaError(
                f"The endpoint {self.server!r} is not encrypted; use https, or accept that with "
                "AWS_ALLOW_HTTP=true or the storage option allow_http=True."
            )
        self.provider = credentials.provider_for(self.location, self.options)

    @property
    def obstore_config(self) -> dict[str, Any]:
        """obstore reads the variables too, so whatever has been decided here is spelled out."""
        options, hosted = self.options, "virtual_hosted_style_request"
        config: dict[str, Any] = dict.fromkeys(("request_payer", "skip_signature", hosted), False)
        config |= {name: options[name] for name in PASSED_ON if name in options}
        endpoint = options.get("endpoint")
        # obstore would take an empty variable for an address.
        if not endpoint and not os.environ.keys().isdisjoint(_SERVER_VARIABLES["endpoint"]):
            endpoint = f"https://s3.{options['region']}.amazonaws.com"
        if endpoint and config[hosted]:
            # obstore names the bucket nowhere, and the server would take the prefix for it.
            scheme, _, host = endpoint.partition("://")
            if _NUMERIC_HOST.match(host):
                config[hosted] = False
            elif not host.startswith(f"{self.bucket}."):
                endpoint = f"{scheme}://{self.bucket}.{host}"
        if endpoint:
            config["endpoint"] = config["aws_endpoint_url_s3"] = endpoint
        return config | {"conditional_put": "etag"}

    @property
    def shareable(self) -> dict[str, Any]:
        return credentials.without_secrets(self._given)

    def __reduce__(self) -> Any:
        raise TypeError("S3 settings hold secrets, and cannot be pickled")
