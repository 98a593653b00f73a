"""Where a remote is: a folder or a URL, with its credentials kept apart from all that is ever shown."""

import os
import re
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.entries.versions import FORMAT_VERSION
from kernelcache.errors import ArgumentError
from kernelcache.support.imports import late
from kernelcache.support.units import Secret, parse_path, tidy

if TYPE_CHECKING:
    from urllib import parse
else:
    parse = late("urllib.parse")

FOLDER = "file"
# Each scheme's module in storage/remote/backends.
BACK_ENDS = {
    FOLDER: "folder",
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys"), "redis"),
    "s3": "s3",
    "gs": "gcs",
    "az": "azure",
    **dict.fromkeys(("http", "https"), "http"),
}
_HOSTS = {"s3": "bucket", "gs": "bucket", "az": "container"}
_FORMS = "a remote is a folder, or a URL that starts with redis://, rediss://, s3://, gs://, az://, http:// or https://"


class Address(NamedTuple):
    """Where a remote is. As text it shows no credential."""

    scheme: str
    # With its port, if it has one. For an object store, the bucket or the container.
    host: str
    path: str
    user: Secret | None = None
    password: Secret | None = None
    # The URL's query, which may hold a password too.
    options: tuple[tuple[str, Secret], ...] = ()
    # Of a folder: whether it is for this user alone.
    private: bool = False
    # The format version in its records' names. Only the migration asks for an earlier one.
    layout: int = FORMAT_VERSION

    def __str__(self) -> str:
        return self.path if self.scheme == FOLDER else f"{self.scheme}://{self.host}{self.path}"

    def with_token(self, token: Secret | None) -> "Address":
        """Adds a token as the password, unless the URL has its own."""
        takes_one = BACK_ENDS[self.scheme] in ("redis", "http")
        return self._replace(password=self.password or token) if takes_one else self

    def without_secrets(self, message: str) -> str:
        """Hides the credentials in what a client library or a server said, which may quote what it was sent."""
        options = [value for name, value in self.options if re.search("pass|token|secret|user", name)]
        for secret in sorted(filter(None, (self.user, self.password, *options)), key=lambda each: -len(each.value)):
            for form in (os.fsdecode(secret.value), repr(secret.value)[2:-1]):
                message = re.sub(rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])", "***", message)
        return message


def parse_address(value: object) -> Address:
    """Reads a folder or a URL. No error quotes the value, which may hold a password."""
    if isinstance(value, os.PathLike) and not re.match(r"\w+:/", os.fsdecode(value)):
        return Address(FOLDER, "", parse_path(value))
    if not isinstance(value, str) or not (text := tidy(value)) or not text.isprintable():
        raise ArgumentError(_FORMS)
    scheme, separator, rest = text.partition("://")
    if not separator:
        # Such as host:6379 or redis:/host, which would otherwise become a folder of that name.
        if re.match(r"[^/]*[:@]", text):
            raise ArgumentError(f"it has no scheme://; {_FORMS}")
        return Address(FOLDER, "", parse_path(text))
    if (scheme := scheme.lower()) not in BACK_ENDS:
        raise ArgumentError(f"its scheme is not known; {_FORMS}")
    return _parse_url(scheme, rest)


def _parse_url(scheme: str, rest: str) -> Address:
    def secret(text: str) -> Secret | None:
        return Secret(parse.unquote_to_bytes(text)) if text else None

    if scheme == FOLDER:
        if not (path := parse.unquote(rest).removeprefix("localhost")).startswith("/"):
            raise ArgumentError("a folder's URL is file:///path, with three slashes")
        return Address(FOLDER, "", parse_path(path))
    # People paste passwords that hold / ? # or @, so the last @ that a host follows is the one that counts.
    # One inside the value of an option does not.
    query_at = re.search(r"\?\w+=", rest)
    before_query = rest[: query_at.start()] if query_at else rest
    if "@" in rest and "@" not in before_query and not _is_location(before_query):
        before_query = rest
    credentials = before_query.rpartition("@")[0]
    location, _, query = rest[before_query.rfind("@") + 1 :].partition("?")
    if not _is_location(location):
        raise ArgumentError(
            f"it needs a {_HOSTS.get(scheme, 'host, and a port from 1 to 65535 if any,')} after "
            f"{scheme}://; in a password, write @ as %40 and ? as %3F"
        )
    if re.search(r"(?i)(?:pass|secret|token)\w*=", location):
        raise ArgumentError("its options must follow a ?, and a password may stand before the host: :PASSWORD@host")
    host, slash, path = location.partition("/")
    user, _, password = credentials.partition(":")
    pairs = (option.partition("=") for option in query.split("&") if option)
    options = tuple((name.lower(), Secret(parse.unquote_to_bytes(text))) for name, _, text in pairs)
    return Address(scheme, host, (slash + path).rstrip("/"), secret(user), secret(password), options)


def _is_location(text: str) -> bool:
    match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?(?:/[^#]*)?", text)
    return match is not None and 0 < int(match[1] or 1) < 65536
