"""Tells from a program's text that its assembler reads no file. It is for assemblers that cannot be asked."""

import re

_KEYWORDS = ("asm", "__asm", "__asm__")
_LITERAL = r'R"(?P<fence>[^\s()\\"]{0,16})\((?s:(?P<raw>.*?))\)(?P=fence)"|"(?P<plain>(?:\\.|[^"\\\n])*)"'
# Literals are matched only so that nothing inside them is.
_KEYWORD = re.compile(rf"{_LITERAL}|'(?:\\.|[^'\\\n])'|\b(?P<keyword>{'|'.join(_KEYWORDS)})\b")
_OPENING = re.compile(r"(?:\s|(?:__)?(?:volatile|inline|goto)(?:__)?\b)*\(\s*")
_NEXT_LITERAL = re.compile(rf"(?:{_LITERAL})\s*")
_LINE_MARKER = re.compile(r"^# \d+ .*", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]+)|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|([0-7]{1,3})|([ntrfv])|([\"'\\]))")
# The first two read a file, and with the others any directive can be put together.
_DIRECTIVES = ("incbin", "include", "macro", "irp", "irpc")
# A directive's start, and a sign that an operand or a dialect's choice goes on with it.
_DIRECTIVE = re.compile(r"(?:(?<![\w.])|(?<=%[a-zA-Z]\d)|(?<=%\d))\.([a-z]*)([%{|}\\$]?)", re.IGNORECASE)


def doubt_in(code: str) -> str:
    """Returns what may have the assembler read a file, or "" if nothing can. `code` has no comments.

    It need not have been preprocessed, but then assembly that a macro puts together is in doubt.
    """
    code = _LINE_MARKER.sub("", code)
    for found in _KEYWORD.finditer(code):
        if found["keyword"]:
            if (text := _text_after(code, found.end())) is None:
                return " ".join(code[found.start() : found.start() + 40].split())
            for name, goes_on in _DIRECTIVE.findall(f"{text}$"):
                if name.lower() in _DIRECTIVES or (
                    goes_on and any(each.startswith(name.lower()) for each in _DIRECTIVES)
                ):
                    return f".{name}"
    return ""


def _text_after(code: str, position: int) -> str | None:
    """Joins the literals of one `asm`. Returns None if it has anything else in their place."""
    if not (opening := _OPENING.match(code, position)):
        return None
    pieces, position = [], opening.end()
    while literal := _NEXT_LITERAL.match(code, position):
        pieces.append(literal["raw"] if literal["plain"] is None else _ESCAPE.sub(_unescaped, literal["plain"]))
        position = literal.end()
    return "".join(pieces) if pieces and code.startswith((")", ":"), position) else None


def _unescaped(escape: re.Match[str]) -> str:
    *hexadecimal, octal, space, itself = escape.groups("")
    if digits := "".join(hexadecimal) or octal:
        return chr(int(digits, 8 if octal else 16) & 0xFF)
    return " " if space else itself
