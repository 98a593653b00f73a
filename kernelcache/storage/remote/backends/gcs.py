"""Google Cloud Storage. obstore finds the credentials, but for those of an external account."""

from functools import partial
from typing import Any

from obstore.store import GCSStore

from kernelcache.settings.address import Address
from kernelcache.storage.remote.backends.bucket import BucketRemote, checked_endpoint, connect_to, options_of, variable
from kernelcache.storage.remote.backends.google_accounts import external_account


class GcsRemote(BucketRemote):
    """A remote in a Google Cloud Storage bucket."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        with self.faults():
            if address.user or address.password:
                raise ValueError("its URL takes no credentials; set GOOGLE_APPLICATION_CREDENTIALS")
            endpoint = options_of(address, "endpoint").get("endpoint") or variable("GOOGLE_BASE_URL")
            self._endpoint = checked_endpoint(endpoint)
            self._account = external_account(socket_timeout)

    def configuration(self) -> dict[str, str]:
        """Returns what obstore does not read from the environment itself, with a token that is good now."""
        given = {"base_url": self._endpoint, "bearer_token": self._account.token() if self._account else ""}
        return {name: text for name, text in given.items() if text}

    def make_store(self, configuration: Any, **options: Any) -> Any:
        """Makes obstore's client."""
        return GCSStore(self.address.host, config=configuration, **options)

    def allows_http(self, configuration: dict[str, str]) -> bool:
        """Whether the user has named an endpoint without TLS."""
        return self._endpoint.lower().startswith("http:")


connect = partial(connect_to, GcsRemote)
