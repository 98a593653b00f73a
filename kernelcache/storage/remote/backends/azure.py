"""Azure Blob Storage. Without a key or a shared access signature, obstore finds an identity."""

import os
from functools import partial
from typing import Any

from obstore.store import AzureStore

from kernelcache.settings.address import Address
from kernelcache.storage.remote.backends.bucket import BucketRemote, checked_endpoint, connect_to, options_of, variable

# For each of obstore's names: the variables that give it, obstore's and the Azure CLI's, and its name in a
# connection string.
_SETTINGS = {
    "account_name": (("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"), "accountname"),
    "account_key": (("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"), "accountkey"),
    "sas_key": (("AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN"), "sharedaccesssignature"),
    "endpoint": (("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"), "blobendpoint"),
}


class AzureRemote(BucketRemote):
    """A remote in a container of Azure Blob Storage."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        self._uses_emulator = variable("AZURE_STORAGE_USE_EMULATOR").lower() in ("1", "true", "on", "yes", "y")
        with self.faults():
            self._configuration = _configuration(address)
            if "account_name" not in self._configuration and not self._uses_emulator:
                raise ValueError("it needs a storage account: add ?account=NAME, or set AZURE_STORAGE_ACCOUNT")

    def configuration(self) -> dict[str, str]:
        """Returns obstore's configuration."""
        return self._configuration

    def make_store(self, configuration: Any, **options: Any) -> Any:
        """Makes obstore's client."""
        return AzureStore(self.address.host, config=configuration, **options)

    def allows_http(self, configuration: dict[str, str]) -> bool:
        """Whether the user has named an endpoint without TLS, or the emulator."""
        return self._uses_emulator or super().allows_http(configuration)


def _configuration(address: Address) -> dict[str, str]:
    """The URL wins over the variables, and those over a connection string."""
    options = options_of(address, "account", "endpoint")
    user, password = (os.fsdecode(secret.value) if secret else "" for secret in (address.user, address.password))
    given = {"account_name": options.get("account") or user, "account_key": password, **options}
    pairs = (each.partition("=") for each in variable("AZURE_STORAGE_CONNECTION_STRING").split(";"))
    in_string = {name.strip().lower(): text.strip() for name, _, text in pairs}
    if in_string.keys() >= {"accountname", "endpointsuffix"}:
        in_string.setdefault("blobendpoint", f"https://{in_string['accountname']}.blob.{in_string['endpointsuffix']}")
    found = {
        name: given.get(name) or variable(*variables) or in_string.get(field, "")
        for name, (variables, field) in _SETTINGS.items()
    }
    found["endpoint"] = checked_endpoint(found["endpoint"]).rstrip("/")
    return {name: text for name, text in found.items() if text}


connect = partial(connect_to, AzureRemote)
