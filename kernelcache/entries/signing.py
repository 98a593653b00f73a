"""The keys that sign and check records: a shared HMAC key, an Ed25519 private key, and trusted public keys."""

import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache.errors import ArgumentError, RefusedRecord, UnreadableRecord
from kernelcache.support.blob import Blob
from kernelcache.support.imports import import_now, late
from kernelcache.support.units import Secret, tidy

if TYPE_CHECKING:
    import hashlib
    import hmac
else:
    hashlib = late("hashlib")
    hmac = late("hmac")

# A key's text says which half it is, so that the private one is never taken for one to pass around.
_PRIVATE, _PUBLIC = "kc-private-", "kc-public-"
_KEY_BYTES = 32
# A signature is an HMAC, or a public key and its Ed25519 signature, or the one and then the other.
_HMAC_BYTES, _ED25519_BYTES = 32, _KEY_BYTES + 64
_SHOWN_DIGITS = 8
_SHARED_SIGNER = b"shared"


class Keys(NamedTuple):
    """The keys of one machine. Where no signature is made or checked, None stands in its place."""

    shared: Secret | None = None
    private: Secret | None = None
    trusted: tuple[str, ...] = ()

    def sign(self, context: bytes, signed: Blob, earlier: object) -> bytes:
        """Makes a signature. Of an `earlier` one it keeps the kind that these keys cannot make."""
        by_shared, by_private = _halves(earlier)
        if self.shared:
            by_shared = _hmac_of(self.shared, context, signed)
        if self.private:
            seed = self.private.value
            by_private = _ed25519().public_key_of(seed) + _ed25519().sign(seed, _message(context, signed))
        return by_shared + by_private

    def check(self, context: bytes, signed: Blob, signature: object) -> None:
        """Raises RefusedRecord unless one of these keys vouches for the bytes."""
        by_shared, by_private = _halves(signature)
        if self.shared and by_shared and hmac.compare_digest(by_shared, _hmac_of(self.shared, context, signed)):
            return
        signer = by_private[:_KEY_BYTES]
        if signer and self._trusts(signer):
            if _ed25519().verifies(signer, by_private[_KEY_BYTES:], _message(context, signed)):
                return
            raise RefusedRecord("it was altered after it was signed")
        if self.shared and by_shared:
            raise RefusedRecord("it was altered, or signed with another KERNELCACHE_SIGNING_KEY")
        if signer:
            shown = _PUBLIC + signer.hex()[:_SHOWN_DIGITS]
            raise RefusedRecord(f"it is signed by {shown}..., which is not in KERNELCACHE_TRUSTED_KEYS")
        if by_shared:
            raise RefusedRecord("it is signed only with a KERNELCACHE_SIGNING_KEY, and none is set here")
        raise RefusedRecord(f"it is not signed, and {self._variable} is set")

    def each_that_signs(self) -> list["Keys"]:
        """Lists each key that can sign, alone."""
        return [each for each in (Keys(shared=self.shared), Keys(private=self.private)) if not only_trusts(each)]

    def signers(self) -> set[bytes]:
        """Names those who sign here, as `signers_of` does."""
        by_private = {_ed25519().public_key_of(self.private.value)} if self.private else set()
        return by_private | ({_SHARED_SIGNER} if self.shared else set())

    def _trusts(self, signer: bytes) -> bool:
        if _PUBLIC + signer.hex() in self.trusted:
            return True
        return self.private is not None and signer == _ed25519().public_key_of(self.private.value)

    @property
    def _variable(self) -> str:
        if self.shared:
            return "KERNELCACHE_SIGNING_KEY"
        return "KERNELCACHE_PRIVATE_KEY" if self.private else "KERNELCACHE_TRUSTED_KEYS"


def only_trusts(keys: Keys | None) -> bool:
    """Whether a machine checks signatures but can make none, so that its fleet would refuse what it compiles."""
    return keys is not None and not (keys.shared or keys.private)


def new_key_pair() -> tuple[str, str]:
    """Makes a private key and its public key, as text."""
    private = Secret(os.urandom(_KEY_BYTES))
    return _PRIVATE + private.value.hex(), public_key_of(private)


def public_key_of(private: Secret) -> str:
    """Returns the text of a private key's public key."""
    public: bytes = _ed25519().public_key_of(private.value)
    return _PUBLIC + public.hex()


def parse_private_key(value: object) -> Secret:
    """Reads a private key. No error quotes it."""
    text = _text_of(value)
    if text.startswith(_PUBLIC):
        raise ArgumentError("it is a public key, which cannot sign; that goes in KERNELCACHE_TRUSTED_KEYS")
    if not _is_key(text, _PRIVATE):
        raise ArgumentError(f"it is not a key from `kernelcache keygen`, which is {_PRIVATE} and 64 hex digits")
    return Secret(bytes.fromhex(text.removeprefix(_PRIVATE)))


def parse_trusted_keys(value: object) -> tuple[str, ...]:
    """Reads public keys: a list, or one text with commas, spaces or lines between them. # starts a comment."""
    given = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    text = re.sub(r"#.*", "", "\n".join(map(_text_of, given)))
    keys = re.findall(r"[^\s,;:'\"\[\]\ufeff]+", text)
    if not keys:
        raise ArgumentError("it names no key")
    # No error quotes a key, as it may be a secret in the wrong place.
    for number, key in enumerate(keys, 1):
        if key.startswith(_PRIVATE):
            raise ArgumentError(f"key {number} is a private key, which must stay secret; give its public key")
        if not _is_key(key, _PUBLIC):
            raise ArgumentError(f"key {number} is not from `kernelcache keygen`, which is {_PUBLIC} and 64 hex digits")
    return tuple(dict.fromkeys(keys))


def signers_of(signature: object) -> set[bytes]:
    """Names those whom a signature claims to be from, unchecked. An HMAC does not name its key, so all count as one."""
    by_shared, by_private = _halves(signature)
    return {by_shared and _SHARED_SIGNER, by_private[:_KEY_BYTES]} - {b""}


def _ed25519() -> Any:
    """Imports Ed25519, which most jobs never need."""
    try:
        return import_now("kernelcache.entries.ed25519")
    except (ImportError, OSError) as error:
        raise UnreadableRecord(f"Ed25519 needs the package cryptography, which cannot be imported ({error})") from None


def _text_of(value: object) -> str:
    if not isinstance(value, str | bytes):
        raise ArgumentError(f"it must be text, not {type(value).__name__}")
    return tidy(value.decode(errors="replace") if isinstance(value, bytes) else value).lower()


def _is_key(text: str, prefix: str) -> bool:
    return re.fullmatch(f"{prefix}[0-9a-f]{{{2 * _KEY_BYTES}}}", text) is not None


def _halves(signature: object) -> tuple[bytes, bytes]:
    """Splits a signature into its HMAC and its Ed25519 part. One that is missing is empty."""
    if isinstance(signature, bytes):
        if len(signature) == _ED25519_BYTES:
            return b"", signature
        if len(signature) in (_HMAC_BYTES, _HMAC_BYTES + _ED25519_BYTES):
            return signature[:_HMAC_BYTES], signature[_HMAC_BYTES:]
    return b"", b""


def _hmac_of(key: Secret, context: bytes, signed: Blob) -> bytes:
    signer = hmac.new(key.value, context, "sha256")
    for chunk in signed.chunks():
        signer.update(chunk)
    return signer.digest()


def _message(context: bytes, signed: Blob) -> bytes:
    """Returns what Ed25519 signs. That needs its message whole in memory, so the record is hashed first."""
    digest = hashlib.sha256()
    for chunk in signed.chunks():
        digest.update(chunk)
    return context + digest.digest()
