"""Reads a value as people type it. It imports nothing, since Python's start-up reads KERNELCACHE_AUTO with it."""

# kernelcache.pth repeats the words for off, so that a Python with the switch off loads nothing.
SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "y", "on"), True)
SWITCH_WORDS |= dict.fromkeys(("0", "false", "no", "n", "off"), False)


def tidy(value: object) -> str:
    """Drops what env files and copy-and-paste leave around a value: a BOM, spaces, a CR, quotes."""
    text = str(value).strip().removeprefix("\ufeff").strip()
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].strip()
    return text


def switch_in(value: object) -> bool | None:
    """Returns whether a value says on or off, or None if it says neither."""
    return SWITCH_WORDS.get(tidy(value).lower())
