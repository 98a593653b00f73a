"""Binds the service's socket, and runs it until a signal ends it."""

import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp

from kernelcache.errors import ArgumentError, KernelCacheError

_SHUTDOWN_SECONDS = 5
# A job looks its kernels up in bursts, with compiles between them.
_KEEP_ALIVE_SECONDS = 60


def listen(
    app: ASGIApp,
    host: str,
    port: int,
    certificate: str | None,
    private_key: str | None,
    announce: Callable[[str], None],
) -> None:
    """Serves `app` until a signal ends it. `announce` gets its URL once it is bound."""
    host = host.strip("[]")
    if private_key and not certificate:
        raise ArgumentError("--tls-key needs --tls-cert")
    config = uvicorn.Config(
        app,
        ssl_certfile=certificate,
        ssl_keyfile=private_key,
        log_level="warning",
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        cause = "they are not a PEM certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
        raise ArgumentError(f"the files of --tls-cert and --tls-key cannot be used: {cause}") from None
    with _bound(host, port) as listener, suppress(KeyboardInterrupt):
        scheme = "https" if certificate else "http"
        announce(f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    # asyncio turns Nagle's algorithm off only on a socket that names TCP as its protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(socket.SOMAXCONN)
    except (OSError, TypeError) as error:
        listener.close()
        cause = getattr(error, "strerror", None) or error
        raise KernelCacheError(f"the service cannot listen on {host} port {port}: {cause}") from None
    return listener
