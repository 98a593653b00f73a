"""Binds the service's socket, and runs it until a signal ends it."""

import gc
import resource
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
# A connection that finds the queue full is tried again only after a second, which is a job's whole timeout. The system
# cuts this to its own limit, net.core.somaxconn.
_BACKLOG = 65_535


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
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        cause = "they are not a PEM certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
        raise ArgumentError(f"the files of --tls-cert and --tls-key cannot be used: {cause}") from None
    _allow_many_files()
    # Each full collection would go through all that has been imported, while every request waits.
    gc.freeze()
    with _bound(host, port) as listener, suppress(KeyboardInterrupt):
        scheme = "https" if certificate else "http"
        announce(f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])


def _allow_many_files() -> None:
    """Lifts the soft limit on descriptors. It is often 1,024, and each node keeps several connections."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _bound(host: str, port: int) -> socket.socket:
    # asyncio turns Nagle's algorithm off only on a socket that names TCP as its protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(_BACKLOG)
    except (OSError, TypeError) as error:
        listener.close()
        cause = getattr(error, "strerror", None) or error
        raise KernelCacheError(f"the service cannot listen on {host} port {port}: {cause}") from None
    return listener
