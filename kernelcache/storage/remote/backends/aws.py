"""Where a bucket is and how to sign for it: from the URL, else the environment, else as the AWS CLI finds out."""

import codecs
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from kernelcache.settings.address import Address
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backends.bucket import checked_endpoint, options_of, variable
from kernelcache.support.imports import import_now, late
from kernelcache.support.locks import Lock

if TYPE_CHECKING:
    import tempfile
else:
    tempfile = late("tempfile")

_CREDENTIALS = ("access_key_id", "secret_access_key", "session_token")
# botocore's name for each settings file, with its variable and its usual place.
_FILES = {
    "config_file": ("AWS_CONFIG_FILE", "~/.aws/config"),
    "credentials_file": ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
}


class AwsSettings:
    """The region, the endpoint and the credentials for one address. Its errors name the cause.

    botocore takes longer to import than many lookups, so it is left alone if it could add nothing.
    """

    def __init__(self, address: Address, timeout: float) -> None:
        options = options_of(address, "endpoint", "region")
        self._timeout = timeout
        self._fixed = _given_credentials(address)
        self._found: Any = None
        self._finding = Lock()
        self.region = options.get("region") or variable("AWS_REGION", "AWS_DEFAULT_REGION")
        endpoint = options.get("endpoint") or variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        has_files = any(map(os.path.exists, _paths().values()))
        if not self._fixed or (has_files and not (self.region and endpoint)):
            with self._session() as session:
                profile = session.get_scoped_config()
                self.region = self.region or profile.get("region", "")
                endpoints = import_now("botocore.configprovider").ConfiguredEndpointProvider
                endpoint = endpoint or endpoints(session.full_config, profile, "s3", {}).provide() or ""
        self.endpoint = checked_endpoint(endpoint)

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
    is_public = variable("AWS_SKIP_SIGNATURE").lower() in ("1", "true", "on", "yes", "y")
    return {"skip_signature": "true"} if is_public else {}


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
