"""Ed25519 on raw keys. It is a module of its own so that only a job that meets such a signature imports it."""

import functools

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

# The functions below import it at their first call, which may be on another thread while this process forks.
import cryptography.hazmat.backends.openssl.backend  # noqa: F401  # isort: skip


@functools.lru_cache(maxsize=8)
def public_key_of(private: bytes) -> bytes:
    """Works out a private key's public key."""
    return Ed25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def sign(private: bytes, message: bytes) -> bytes:
    """Signs a message. One key and one message always give the same signature."""
    return Ed25519PrivateKey.from_private_bytes(private).sign(message)


def verifies(public: bytes, signature: bytes, message: bytes) -> bool:
    """Whether the holder of a public key's private key signed a message."""
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, message)
    except InvalidSignature:
        return False
    return True
