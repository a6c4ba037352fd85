"""Who signs the requests, and how secrets reach worker processes without entering a pickle."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tensorwell._util.extras import require
from tensorwell.errors import SchemaError, StorageError

_KEYS = ("access_key_id", "secret_access_key", "session_token")
_SECRET_OPTIONS = (*_KEYS, "credential_provider", "proxy_url", "sse_customer_key_base64")
REFERENCE = "secrets_reference"
_WORKER_VARIABLE = "TENSORWELL_S3_SECRETS"
# With any of these, obstore asks the service that they name, and not the instance's metadata.
_ROLE_VARIABLES = (
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)

_kept: dict[str, dict[str, Any]] = {}


def without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with a random reference to their secrets that only this process can follow."""
    public = {name: value for name, value in options.items() if name not in _SECRET_OPTIONS}
    if secrets := {name: options[name] for name in _SECRET_OPTIONS if name in options}:
        known = (reference for reference, kept in list(_kept.items()) if kept == secrets)
        public[REFERENCE] = next(known, None) or os.urandom(16).hex()
        _kept[public[REFERENCE]] = secrets
    return public


def secrets_of(reference: str) -> dict[str, Any]:
    inherited = json.loads(os.environ.get(_WORKER_VARIABLE, "{}"))
    return dict(_kept.get(reference) or inherited.get(reference, {}))


def worker_environment() -> dict[str, str]:
    """Variables that let a child process follow the references in what this one has pickled."""
    secrets = json.loads(os.environ.get(_WORKER_VARIABLE, "{}"))
    for reference, kept in list(_kept.items()):
        secrets[reference] = {name: value for name, value in kept.items() if type(value) is str}
    return {_WORKER_VARIABLE: json.dumps(secrets)} if secrets else {}


def read_profile(name: str | None) -> dict[str, str]:
    """A profile's entries in the AWS command line's two files; `endpoint_url` is that for S3."""
    # Only its reader of files: a client, or its chain of credentials, would ask hosts by itself.
    session = require("botocore.session", "s3", "An S3 location").Session()
    try:
        config = session.full_config
    except sys.modules["botocore.exceptions"].ConfigParseError as error:
        config, path = None, error.kwargs["path"]  # The error's cause quotes a line of the file.
    if config is None:
        raise SchemaError(f"{path!r} is not a file of [profile] sections and settings; repair it.")
    entries = dict(config["profiles"].get(name or os.environ.get("AWS_PROFILE") or "default", {}))
    for section in (config.get("services", {}).get(entries.get("services"), {}), entries):
        if isinstance(s3 := section.get("s3"), dict) and s3.get("endpoint_url"):
            return entries | {"endpoint_url": s3["endpoint_url"]}
    return entries


def provider_for(location: str, options: Mapping[str, Any]) -> Callable[[], Any] | None:
    """What obstore calls for keys, or None where the user has named a service that gives them.

    Left to itself, obstore falls back on the instance's metadata address, which nobody named.
    """
    if provider := options.get("credential_provider"):
        return _CheckedProvider(provider)
    if options.get("skip_signature"):
        return _fixed("", "", None)
    if keys := _complete("storage_options", *map(options.get, _KEYS)):
        return keys
    if options.get("instance_role"):
        return None
    if "profile" not in options:
        found = [os.environ.get(f"AWS_{name.upper()}") for name in _KEYS]
        if keys := _complete("The AWS_* variables", *found):
            return keys
        if any(all(map(os.environ.get, names)) for names in _ROLE_VARIABLES):
            return None
    profile = read_profile(options.get("profile"))
    if keys := _complete("The profile's entries", *(profile.get(f"aws_{n}") for n in _KEYS)):
        return keys
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false":
        return None
    lost = " Those in storage_options are never pickled." if REFERENCE in options else ""
    if name := options.get("profile") or os.environ.get("AWS_PROFILE"):
        lost += f" The profile {name!r:.80} {'holds no keys' if profile else 'was not found'}."
    raise StorageError(
        f"There are no credentials for {location!r}.{lost} Set AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY, or give storage_options: access_key_id and secret_access_key, a "
        "profile that holds keys, skip_signature=True for a public bucket, or instance_role=True "
        "to ask the machine's metadata service."
    )


class _CheckedProvider:
    """A user's function. It fails in words that `Failure` knows, and that quote no secret."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        if hasattr(function, "refresh_threshold"):
            self.refresh_threshold = function.refresh_threshold

    def __call__(self) -> dict[str, Any]:
        try:
            found = self._function()
        except Exception as error:
            raise RuntimeError(f"<Provider>raised {type(error).__name__}</Provider>") from None
        with suppress(SchemaError):
            names = ("access_key_id", "secret_access_key", "token")
            if isinstance(found, Mapping) and (keys := _complete("", *map(found.get, names))):
                return {**keys(), "expires_at": found.get("expires_at")}
        raise RuntimeError("<Provider>did not return a dict of usable keys</Provider>")


def _complete(origin: str, key: Any, secret: Any, token: Any) -> Callable[[], Any] | None:
    if bool(key) != bool(secret):
        missing = "secret access key" if key else "access key id"
        raise SchemaError(f"{origin} lack the {missing}; give both parts of the key.")
    if not key:
        return None
    parts = [str(part or "").strip() for part in (key, secret, token)]
    # obstore panics, quoting the value, where one cannot go in a header.
    if not all(part.isascii() and part.isprintable() for part in parts):
        raise SchemaError(f"{origin} hold a key with characters that no key has; copy it again.")
    return _fixed(parts[0], parts[1], parts[2] or None)


def _fixed(key: str, secret: str, token: str | None) -> Callable[[], Any]:
    keys = {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": None}
    return lambda: keys
