"""Tokens for Google's identity federation, whose credentials files obstore cannot read. google-auth gets them."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backends.bucket import variable
from kernelcache.support.imports import import_now
from kernelcache.support.locks import Lock

# A workload's identity, and a person's after `gcloud auth application-default login` in a workforce pool.
_WORKLOAD, _PERSON = "external_account", "external_account_authorized_user"
# Impersonating a service account needs this one, and it covers storage.
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
# obstore's own ways to name credentials, which come before the application default ones.
_OTHER_CREDENTIALS = (
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
)
_MAX_FILE_BYTES = 1 << 20


class ExternalAccount:
    """The credentials in one file. Its errors are ValueErrors that name the file and the cause."""

    def __init__(self, path: str, info: Mapping[str, Any], timeout: float) -> None:
        self._path, self._timeout = path, timeout
        self._renewing = Lock()
        try:
            self._request = import_now("google.auth.transport.requests").Request()
            # google.auth.default would also ask for the project, which takes a request and a permission.
            kind = import_now(f"google.auth.{_module_for(info)}").Credentials
            self._credentials = (
                kind.from_info(info, scopes=[_SCOPE]) if info["type"] == _WORKLOAD else kind.from_info(info)
            )
        except ImportError as error:
            raise ValueError(f"an external account needs `pip install 'kernelcache[gcs]'` ({error})") from None
        except Exception as error:
            raise ValueError(f"{path} describes no valid external account: {error}") from None

    def token(self) -> str:
        """Returns an access token. Getting or renewing one takes requests, and may run a program."""
        # Google's token service is no silence of the remote's.
        progress.moved(extra_seconds=self._timeout)
        with self._renewing:
            if not self._credentials.valid:
                try:
                    self._credentials.refresh(partial(self._request, timeout=self._timeout))
                except Exception as error:
                    cause = error.args[0] if error.args and not isinstance(error, OSError) else error
                    raise ValueError(f"the external account of {self._path} got no token: {cause}") from None
            token: str = self._credentials.token
        progress.moved()
        if not token:
            raise ValueError(f"the external account of {self._path} got an answer with no token")
        return token


def external_account(timeout: float) -> ExternalAccount | None:
    """Returns the application default credentials if they are an external account's. obstore judges any others."""
    gcloud = variable("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    path = variable("GOOGLE_APPLICATION_CREDENTIALS") or f"{gcloud}/application_default_credentials.json"
    info = None
    if os.path.isfile(path) and not variable(*_OTHER_CREDENTIALS):
        with suppress(OSError, ValueError, RecursionError), open(path, "rb") as file:
            info = json.loads(file.read(_MAX_FILE_BYTES))
    is_external = isinstance(info, dict) and info.get("type") in (_WORKLOAD, _PERSON)
    return ExternalAccount(path, info, timeout) if info and is_external else None


def _module_for(info: Mapping[str, Any]) -> str:
    """Names google-auth's module for an account, by where its own identity comes from."""
    if info["type"] == _PERSON:
        return _PERSON
    source = info.get("credential_source") or {}
    return "aws" if "environment_id" in source else "pluggable" if "executable" in source else "identity_pool"
