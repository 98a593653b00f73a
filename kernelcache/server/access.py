"""Who may ask the service for what."""

import base64
import hmac
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from kernelcache.support.units import Secret

# Makes a browser ask for the token, as a password.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="kernelcache: any user name, and the token", charset="UTF-8"'}


class Tokens(NamedTuple):
    """The token that allows everything, and the one that allows reading."""

    write: Secret | None
    read: Secret | None

    def check(self, headers: Headers, *, only_reads: bool) -> None:
        """Raises HTTPException unless the request is allowed."""
        given = _token_in(headers.get("authorization", ""))
        writes, reads = (token is not None and hmac.compare_digest(token.value, given) for token in self)
        if not (writes or reads):
            raise HTTPException(401, "the token is missing or wrong; see KERNELCACHE_REMOTE_TOKEN", _CHALLENGE)
        if not writes and not only_reads:
            raise HTTPException(403, "this token is read-only")


def _token_in(authorization: str) -> bytes:
    scheme, _, text = authorization.strip().partition(" ")
    if scheme.lower() == "bearer":
        return text.strip().encode("latin-1")
    try:
        user, _, password = base64.b64decode(text).partition(b":") if scheme.lower() == "basic" else (b"",) * 3
    except ValueError:
        return b""
    return password.strip() or user
