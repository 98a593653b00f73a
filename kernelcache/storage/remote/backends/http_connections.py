"""The connections of the service's client: direct or through a proxy, and closed once their call is to end."""

import base64
import http.client
import io
import ssl
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from kernelcache.errors import ArgumentError
from kernelcache.settings.address import Address, parse_address
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import MAX_CONNECTIONS
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from urllib import request as urllib_request
else:
    urllib_request = late("urllib.request")


def pool_for(address: Address, proxy_url: str) -> urllib3.PoolManager:
    """Makes the pool of connections. They go through a proxy only if the URL names one, or says `env`."""
    options: dict[str, Any] = {"maxsize": MAX_CONNECTIONS}
    if address.scheme == "https":
        # One for all connections, since loading the certificates takes longer than a lookup.
        options["ssl_context"] = ssl.create_default_context()
    if proxy_url.lower() == "env":
        is_exempt = urllib_request.proxy_bypass(address.host)
        proxy_url = "" if is_exempt else urllib_request.getproxies().get(address.scheme, "")
    pool = _through_proxy(proxy_url, options) if proxy_url else urllib3.PoolManager(**options)
    pool.pool_classes_by_scheme = {"http": _PlainPool, "https": _TlsPool}
    return pool


def basic_login(address: Address) -> str:
    """Makes the value of an authorization header from an address's user and password."""
    pair = (secret.value if secret else b"" for secret in (address.user, address.password))
    return "Basic " + base64.b64encode(b":".join(pair)).decode()


def _through_proxy(url: str, options: dict[str, Any]) -> urllib3.PoolManager:
    with suppress(ArgumentError):
        proxy = parse_address(url if "://" in url else f"http://{url}")
        if proxy.scheme in ("http", "https"):
            login = {"Proxy-Authorization": basic_login(proxy)} if proxy.user or proxy.password else {}
            return urllib3.ProxyManager(str(proxy), proxy_headers=login, **options)
    raise ValueError("its proxy must be an http:// or https:// URL, or env")


class _CheckedReader(io.RawIOBase):
    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        progress.check()
        count: int = self._raw.readinto(buffer)
        return count

    def close(self) -> None:
        super().close()
        self._raw.close()


class _Answer(http.client.HTTPResponse):
    """Left alone, http.client reads `100 Continue`, headers and trailers for as long as they come."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fp = io.BufferedReader(_CheckedReader(self.fp.detach()))


class _PlainConnection(HTTPConnection):
    response_class = _Answer


class _TlsConnection(HTTPSConnection):
    response_class = _Answer


class _PlainPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _PlainConnection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection
