"""Remembers slow answers about installed files, such as a compiler's version, so a warm start need not ask."""

import os
from collections.abc import Callable
from contextlib import suppress

import xxhash

from kernelcache.cache.folder import Folder, read_file

_MAX_ANSWER_BYTES = 16 << 20
_answers: dict[str, str] = {}


def stamps(*files: str) -> list[tuple[str, int, int]]:
    """Facts that change when a file is replaced."""
    return [(file, (status := os.stat(file)).st_size, status.st_mtime_ns) for file in files]


def remembered(folder: Folder | None, facts: object, ask: Callable[[], str]) -> str:
    """The answer of `ask`, which is called again only for other `facts`."""
    question = xxhash.xxh3_128_hexdigest(ascii(facts).encode())
    answer = _read(folder, question) if folder else None
    if answer is None:
        answer = _answers.get(question) or ask()
        if folder:
            with suppress(OSError):
                _write(folder, question, answer)
    _answers[question] = answer
    return answer


def _read(folder: Folder, question: str) -> str | None:
    try:
        folder.check_owner()
        data = read_file(os.path.join(folder.root, "toolchains", question), _MAX_ANSWER_BYTES)
    except OSError:
        return None
    answer = data.partition(b"\n")[2]
    return answer.decode(errors="replace") if data == _checksummed(answer) else None


def _write(folder: Folder, question: str, answer: str) -> None:
    """Needs no rename: racing writers write the same bytes, and a partial file fails its checksum."""
    with open(folder.open(os.path.join(folder.make("toolchains"), question)), "wb") as file:
        file.write(_checksummed(answer.encode()))
        file.truncate()


def _checksummed(answer: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(answer).encode() + b"\n" + answer
