"""The standard AWS settings, as obstore takes them. It reads the environment itself, but no profile."""

import configparser
import os
from collections.abc import Callable
from typing import Any

from kernelcache.errors import ArgumentError
from kernelcache.settings.address import Address, parse_address
from kernelcache.support.units import tidy

# For each of obstore's names: the variables that give it, in order, and its name in a profile.
_PLACE = {
    "region": (("AWS_REGION", "AWS_DEFAULT_REGION"), "region"),
    "endpoint": (("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"), "endpoint_url"),
}
_CREDENTIALS = ("access_key_id", "secret_access_key", "session_token")
# With one of these, obstore fetches credentials from somewhere other than the instance metadata service.
_OTHER_SOURCES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)


def configuration(address: Address) -> dict[str, str]:
    """The URL wins over the environment, and that over the profile. Raises ValueError with the cause."""
    options = {name.removesuffix("_url"): os.fsdecode(secret.value) for name, secret in address.options}
    if not options.keys() <= _PLACE.keys():
        raise ValueError("an s3:// URL takes the options endpoint and region, and no other")
    profile = _profile()
    found = {
        name: options.get(name) or next(filter(None, map(_variable, variables)), profile.get(in_profile, ""))
        for name, (variables, in_profile) in _PLACE.items()
    }
    sources = (
        [os.fsdecode(secret.value) if secret else "" for secret in (address.user, address.password, None)],
        [_variable(f"AWS_{name.upper()}") for name in _CREDENTIALS],
        [profile.get(f"aws_{name}", "") for name in _CREDENTIALS],
    )
    if credentials := next((source for source in sources if any(source[:2])), None):
        if not all(credentials[:2]):
            raise ValueError("an access key's id and its secret go together, and one of them is missing")
        found |= zip(_CREDENTIALS, credentials)
    elif not any(map(_variable, _OTHER_SOURCES)):
        if profile.keys() & {"role_arn", "sso_session", "sso_start_url", "credential_process"}:
            raise ValueError("the AWS profile holds no keys; get them with `aws configure export-credentials`")
        if _variable("AWS_EC2_METADATA_DISABLED").lower() == "true":
            raise ValueError("there are no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    if found["endpoint"] and not _is_endpoint(found["endpoint"]):
        raise ValueError("its endpoint must be an http:// or https:// URL")
    # obstore would let AWS_ENDPOINT_URL_S3 win over the endpoint that it is given.
    found["aws_endpoint_url_s3"] = found["endpoint"]
    return {name: text for name, text in found.items() if text}


def own_keys(found: dict[str, str]) -> Callable[[], Any] | None:
    """A provider, for keys to which obstore would otherwise add the session token of the environment's."""
    if "access_key_id" not in found or "session_token" in found or "AWS_SESSION_TOKEN" not in os.environ:
        return None
    return lambda: {name: found[name] for name in _CREDENTIALS[:2]} | {"token": None, "expires_at": None}


def _is_endpoint(text: str) -> bool:
    try:
        return parse_address(text).scheme in ("http", "https")
    except ArgumentError:
        return False


def _variable(name: str) -> str:
    return tidy(os.environ.get(name, ""))


def _profile() -> dict[str, str]:
    chosen = _variable("AWS_PROFILE")
    name, found = chosen or "default", dict[str, str]()
    for variable, default, sections in (
        ("AWS_CONFIG_FILE", "~/.aws/config", [f"profile {name}", *["default"] * (name == "default")]),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", [name]),
    ):
        path = os.path.expanduser(_variable(variable) or default)
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(path, "utf-8-sig")
        except (configparser.Error, UnicodeError):
            # Its own message quotes the line, which may be a secret.
            raise ValueError(f"{path} is not a valid AWS settings file") from None
        for section in filter(parser.has_section, sections):
            found |= parser[section]
    if chosen and not found and not _variable("AWS_ACCESS_KEY_ID"):
        raise ValueError(f"the profile {chosen!r} of AWS_PROFILE is in no AWS settings file")
    return found
