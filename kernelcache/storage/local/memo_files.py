"""Remembers slow answers, such as a compiler's version, so a warm start need not ask. Any can be deleted."""

import os
from collections.abc import Callable
from contextlib import suppress

import xxhash

from kernelcache.settings.folder import Folder, read_file

# The folders that hold them.
TOOLCHAINS, PLANS = "toolchains", "plans"
_MAX_ANSWER_BYTES = 16 << 20
_answers: dict[str, str] = {}


def stamps(*files: str) -> list[tuple[str, int, int]]:
    """Facts that change when a file is replaced."""
    return [(file, (status := os.stat(file)).st_size, status.st_mtime_ns) for file in files]


def remembered(folder: Folder | None, facts: object, ask: Callable[[], str]) -> str:
    """The answer of `ask`, which is called again only for other `facts`."""
    question = xxhash.xxh3_128_hexdigest(ascii(facts).encode())
    stored = read(folder, TOOLCHAINS, question) if folder else None
    answer = (_answers.get(question) or ask()) if stored is None else stored.decode(errors="replace")
    if folder and stored is None:
        write(folder, TOOLCHAINS, question, answer.encode())
    _answers[question] = answer
    return answer


def read(folder: Folder, kind: str, name: str) -> bytes | None:
    try:
        folder.check_owner()
        data = read_file(f"{folder.root}/{kind}/{name}", _MAX_ANSWER_BYTES)
    except OSError:
        return None
    answer = data.partition(b"\n")[2]
    return answer if data == _checksummed(answer) else None


def write(folder: Folder, kind: str, name: str, answer: bytes) -> None:
    """Needs no rename, as a partial or mixed file fails its checksum. A failure costs only time."""
    with suppress(OSError), open(folder.open(os.path.join(folder.make(kind), name)), "wb") as file:
        file.write(_checksummed(answer))
        file.truncate()


def _checksummed(answer: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(answer).encode() + b"\n" + answer
