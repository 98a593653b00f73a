"""The line that names a long compile, since people take its silence for a hang."""

ANNOUNCE_SECONDS = 10.0


def announcement(name: str, origin: str) -> str:
    """Says that a compile is still under way."""
    by = f" ({origin})" if origin else ""
    return f"still compiling {name}{by} after {ANNOUNCE_SECONDS:g} s"
