"""Where a bucket is and how to sign for it: from the URL, else the environment, else as the AWS CLI finds out."""

import codecs
import ipaddress
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from kernelcache.settings.address import Address
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backends.bucket import checked_endpoint, options_of, variable
from kernelcache.support.imports import import_now, late
from kernelcache.support.locks import Lock
from kernelcache.support.units import tidy

if TYPE_CHECKING:
    import tempfile
else:
    tempfile = late("tempfile")

_CREDENTIALS = ("access_key_id", "secret_access_key", "session_token")
_STYLE = "addressing_style"
_YES = ("1", "true", "on", "yes", "y")
# botocore's name for each settings file, with its variable and its usual place.
_FILES = {
    "config_file": ("AWS_CONFIG_FILE", "~/.aws/config"),
    "credentials_file": ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
}


class AwsSettings:
    """The region, the endpoint, the addressing style and the credentials for one address. Its errors name the cause.

    botocore takes longer to import than many lookups, so it is left alone if it could add nothing.
    """

    def __init__(self, address: Address, timeout: float) -> None:
        options = options_of(address, "endpoint", "region", _STYLE)
        self._timeout = timeout
        self._fixed = _given_credentials(address)
        self._found: Any = None
        self._finding = Lock()
        self.region = options.get("region") or variable("AWS_REGION", "AWS_DEFAULT_REGION")
        endpoint = options.get("endpoint") or variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        # This variable is obstore's own. With it, an endpoint has the bucket's name in it already.
        is_in_endpoint = variable("AWS_VIRTUAL_HOSTED_STYLE_REQUEST").lower() in _YES
        style = options.get(_STYLE, "")
        has_files = any(map(os.path.exists, _paths().values()))
        if not self._fixed or (has_files and not (self.region and endpoint)) or (not style and _names_a_style()):
            with self._session() as session:
                profile = session.get_scoped_config()
                self.region = self.region or profile.get("region", "")
                endpoints = import_now("botocore.configprovider").ConfiguredEndpointProvider
                endpoint = endpoint or endpoints(session.full_config, profile, "s3", {}).provide() or ""
                style = style or _style_in(profile, session.full_config)
        if (style := tidy(style).lower()) not in ("", "auto", "path", "virtual"):
            raise ValueError(f"{_STYLE} must be virtual, path or auto")
        self.endpoint = checked_endpoint(endpoint)
        # Whether the bucket is named in the host, which the endpoint then includes, and not in the path.
        self.is_virtual = is_in_endpoint or (style == "virtual" and _fits_a_host(address.host, self.endpoint))
        if self.is_virtual and self.endpoint and not is_in_endpoint:
            self.endpoint = _with_bucket(self.endpoint, address.host)

    def credentials(self) -> dict[str, str]:
        """Returns credentials under obstore's names. botocore renews those that expire, which may take requests."""
        if self._fixed:
            return self._fixed
        # A sign-on service, or a program that prints keys, is no silence of the remote's.
        progress.moved(extra_seconds=self._timeout)
        with self._finding:
            if self._found is None:
                with self._session() as session:
                    # botocore does not read AWS_REGION, and asks for a role in no region by default.
                    session.set_config_variable("region", self.region or "us-east-1")
                    self._found = session.get_credentials()
        if self._found is None:
            raise ValueError("there are no AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret")
        now = self._found.get_frozen_credentials()
        progress.moved()
        return dict(zip(_CREDENTIALS, (now.access_key, now.secret_key, now.token or "")))

    @contextmanager
    def _session(self) -> Iterator[Any]:
        """Yields a botocore session, whose settings files can be read until the block ends."""
        try:
            session = import_now("botocore.session").Session()
        except ImportError as error:
            raise ValueError(f"it needs `pip install 'kernelcache[s3]'` ({error})") from None
        limits = {"connect_timeout": self._timeout, "read_timeout": self._timeout, "retries": {"max_attempts": 2}}
        session.set_default_client_config(import_now("botocore.config").Config(**limits))
        with ExitStack() as copies:
            for name, path in _paths().items():
                session.set_config_variable(name, _without_bom(path, copies))
            try:
                known = session.available_profiles
            except import_now("botocore.exceptions").ConfigParseError:
                raise ValueError(f"{' or '.join(_paths().values())} is not a valid AWS settings file") from None
            chosen = variable("AWS_DEFAULT_PROFILE", "AWS_PROFILE")
            if chosen and chosen not in known and not self._fixed:
                raise ValueError(f"the profile {chosen!r} of AWS_PROFILE is in no AWS settings file")
            # As botocore would read it from the variable, but tidied. Set as an override, it would hide a web identity.
            constant = import_now("botocore.configprovider").ConstantProvider(chosen if chosen in known else None)
            session.get_component("config_store").set_config_provider("profile", constant)
            yield session


def _given_credentials(address: Address) -> dict[str, str]:
    """Returns the keys of the URL or of the environment, if either has any."""
    sources = (
        [os.fsdecode(secret.value) if secret else "" for secret in (address.user, address.password, None)],
        [variable(f"AWS_{name.upper()}") for name in _CREDENTIALS],
    )
    if keys := next((source for source in sources if any(source[:2])), None):
        if not all(keys[:2]):
            raise ValueError("an access key's id and its secret go together, and one of them is missing")
        return dict(zip(_CREDENTIALS, keys))
    is_public = variable("AWS_SKIP_SIGNATURE").lower() in _YES
    return {"skip_signature": "true"} if is_public else {}


def _names_a_style() -> bool:
    """Whether a settings file may hold an addressing style. Only then is botocore worth its import."""
    for path in filter(os.path.isfile, _paths().values()):
        with suppress(OSError), open(path, "rb") as file:
            if _STYLE.encode() in file.read().lower():
                return True
    return False


def _style_in(profile: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    """Returns the addressing style under `s3` in a profile, or else in the profile's `services` section."""
    for section in (profile, config.get("services", {}).get(profile.get("services"), {})):
        if isinstance(nested := section.get("s3"), dict):
            for name, style in nested.items():
                if name.lower() == _STYLE:
                    return str(style)
    # If its line is not indented, it stands in the profile itself.
    return str(profile.get(_STYLE, ""))


def _fits_a_host(bucket: str, endpoint: str) -> bool:
    """Whether a bucket's name can go before an endpoint's. If not, the AWS CLI puts it in the path too."""
    with suppress(ValueError):
        ipaddress.ip_address(urlsplit(endpoint).hostname or "")
        return False
    # A certificate for *.host covers no name with a dot.
    dot = "." if endpoint.lower().startswith("http:") else ""
    return bool(re.fullmatch(f"[a-z0-9][a-z0-9{dot}-]{{1,61}}[a-z0-9]", bucket))


def _with_bucket(endpoint: str, bucket: str) -> str:
    parts = urlsplit(endpoint.rstrip("/"))
    return parts._replace(netloc=f"{bucket}.{parts.netloc}").geturl()


def _paths() -> dict[str, str]:
    return {name: os.path.expanduser(variable(named_by) or usual) for name, (named_by, usual) in _FILES.items()}


def _without_bom(path: str, copies: ExitStack) -> str:
    """Returns a file's path, or that of a private copy if it starts with a byte order mark, which botocore refuses."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return path
    with open(path, "rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            return path
        copy = copies.enter_context(tempfile.NamedTemporaryFile(prefix="kernelcache-"))
        copy.write(file.read())
        copy.flush()
    return copy.name
