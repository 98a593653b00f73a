"""Hides values that look like secrets, in any text that is shown. What is stored, and so every key, stays as it is.

A value is known by the name that it is given, or by its own shape. Kernels are full of names such as KEY_DIM and
NUM_TOKENS, whose values explain a miss. So the less a name says, the more its value must look like a secret.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

HIDDEN = "***"
# A shorter secret may be an ordinary word, so it is hidden only where it is named.
_SHORTEST_SOUGHT = 6
_MOST_SOUGHT = 100

# How surely a name is that of a secret. Each pattern is sought in the name's words, in lower case and joined by _.
_NO, _PERHAPS, _LIKELY, _SURELY = range(4)
_HINTS = ("tok", "key", "secret", "pass", "pw", "cred", "auth", "bearer", "cookie", "_pat", "_sas", "sig", "_dsn")
_SURE_NAME = (
    r"secret|passw(?:or)?d|passphrase|passcode|credential|(?:^|_)(?:creds?|authorization|bearer)(?:_|$)|_pwd$"
    r"|(?:^|_)(?:db|user|admin|redis|proxy)_?pass$"
    r"|(?:api|access|auth|private|signing|licen[cs]e|encryption|account|session|refresh|(?:^|_)(?:hf|hub|github|gh|ssh))"
    r"_?(?:token|key)"
)
_LIKELY_NAME = r"(?<!per_)token(?:_?\d+)?$|(?:^|_)auth$"
# Only of a macro, a variable or an option.
_LIKELY_IN_CAPITALS = r"(?:^|_)(?:key|pass|pwd)(?:_?\d+)?$|_(?:pat|sas|dsn)$"
_POSSIBLE_NAME = r"token|key|pass$|(?:^|_)(?:tok|pass|pwd?|auth|cookie|sig|pat|sas|dsn)(?:_|\d|$)"

_NAME_MARKS = "abcdefghijklmnopqrstuvwxyz0123456789_.-"
_MAX_NAME = 100
_STRING = r'''(?:"""(?s:.{0,4096}?)"""|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')'''
# C and Python join strings that follow each other.
_STRINGS = rf"(?:u8|[LRbfru])?{_STRING}(?:(?:\s|\\\n){{1,200}}+{_STRING})*+"
# As a shell reads one, but for the comma or the semicolon that follows it in a sentence.
_WORD = rf"(?:{_STRING}|\\\S|[^\s,;]|[,;](?=\S))++"
_ATOM = r"[\w+/.~@$%^!#-]{1,4096}+=?+=?+"
# What stands between a name and its value, and the value, in each place where one is given.
_IN_AN_OPTION_LINE = rf"=((?:{_WORD}|[ \t,;]++(?![-(\s])(?=.))++)"
_IN_AN_OPTION = rf"=(?!=)({_WORD})"
_IN_A_QUOTED_OPTION = r"=((?:[^{0}\\\n]|\\.)++)(?={0}(?:[\s,)\]]|$))"
_AS_THE_NEXT_ARGUMENT = rf"\s(?!-)({_WORD})"
_IN_A_MACRO = rf"(?:[ \t]|\\\r?\n)++(\(?{_STRINGS}\)?|[^\s(]\S*+)"
_ALREADY_HIDDEN = r"(?:=|\s++)\*\*\*(?:[\s,;]|$)"
_IN_CODE = (
    rf"""(?:["']?\]?|\[\w*+\]|:[ \t]*+[\w.]++)[ \t]*+(?::?=|:|\{{)\s{{0,200}}+(?:[\w.:]*+\(\s{{0,200}}+)?({_STRINGS})"""
    r"""|\\":[ \t]*+\\"([^"\\\n]++)"""
    rf"""|=(?:\\["'])?({_ATOM})(?![(\[])"""
    rf"""|["']?:[ \t]*+({_ATOM})(?=[ \t]*+(?:[,;}})\r\n]|->|$))"""
    rf"|[ \t]*+=[ \t]*+(?P<expression>{_ATOM})(?![(\[])"
)
# As in `setenv("HF_TOKEN", "...")`, or after a type. Any text may stand there, so it must look random.
_QUOTED_NEARBY = rf"""[^\n;]{{0,40}}?["'](?P<nearby>{_ATOM})\\?["']"""

# Values that say nothing of a secret: switches, types, and what follows the colon of an `if`.
_HARMLESS = (
    r"(?i)[01]?|true|false|none|null|on|off|bool|int|float|double|half|str|constexpr|(?:tl|torch|np|jnp)\.\w+|__nv_\w+"
    r"|pass|break|continue|return|\*?(?:[iuf]|fp|bf|u?int|b?float)\d{1,2}(?:_t|x\d+|_?e\dm?\d?[a-z]*\d*|\[.*\].*)?"
    r"|(?:unsigned )?(?:char|short|int|long|long long)|unsigned"
)
_MAX_HARMLESS = 200
# Sizes, factors and bit masks.
_PLAIN_NUMBER = r"(?i)(?:-?\d{1,7}(?:\.\d+)?(?:e[+-]?\d\d?)?|0x[0178f]{1,16})[ful]*|\d{1,4}(?:x\d{1,4})+"
# A letter after a digit, or a long run. Identifiers such as tokens_1d and CacheModifiedInputIterator are neither.
_RANDOM = r"(?<!_)\d[A-Za-z]|(?<![A-Za-z0-9])(?!(?:[A-Z][a-z]{2,}+)++\b)[A-Za-z0-9]{20}"

# Secrets that need no name, each after a text that it must hold. A group, where there is one, is the secret.
_SHAPES = (
    ("hf_", r"\bhf_(?=[a-z]*+[A-Z0-9])[A-Za-z0-9]{16,}+|\bhf_[a-z]{30,}+"),
    ("gh", r"\bgh[pousr]_[A-Za-z0-9]{20,}+"),
    ("github_pat_", r"\bgithub_pat_\w{20,}+"),
    ("sk-", r"\bsk-[\w-]{20,}+"),
    ("sk_", r"\bsk_(?:live|test)_\w{16,}+"),
    *((start, rf"\b{start}[\w+/=-]{{16,}}+") for start in ("glpat-", "nvapi-", "wandb_v1_", "kc-private-", "AIza")),
    *((start, rf"\b{start}[A-Z0-9]{{16}}\b") for start in ("AKIA", "ASIA")),
    ("xox", r"\bxox[a-z]-[\w-]{10,}+"),
    ("eyJ", r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+"),
    ("Bearer ", r"\bBearer ([\w.~+/=-]{8,}+)"),
    ("Basic ", r"Authorization\W{1,4}Basic ([\w+/=]{8,}+)"),
    ("://", r"""://[^\s/:@"']*+:([^\s/"']{1,500})@"""),
    ("://", r"""://([^\s/:@"']{16,500}+)@"""),
    ("Signature=", r"[?&](?:X-[A-Za-z]{3,4}-)?Signature=([\w%+/=~-]{8,}+)"),
    ("hooks.slack", r"hooks\.slack\.com/services/([\w/]{8,}+)"),
    ("PRIVATE KEY", r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(.*?)(?:-----END |\Z)"),
)


def masked(text: str, name: str = "", known: Iterable[str] = ()) -> str:
    """Returns a text with *** for each value that looks like a secret, and with as many lines as before.

    `name` is what the whole text is the value of, such as a key part's name. `known` are secrets from elsewhere.
    """
    if name and _is_secret(name, text):
        return _hidden(text)
    spans = [*_spans(text)]
    for secret in known:
        if secret in text:
            spans += [found.span() for found in re.finditer(rf"(?<![A-Za-z]){re.escape(secret)}(?![A-Za-z])", text)]
    pieces, done = [], 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= done:
            pieces += [text[done:start], _hidden(text[start:end])]
        elif end > done:
            pieces.append(f"\n{HIDDEN}" * text.count("\n", done, end))
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def secrets_in(texts: Iterable[tuple[str, str]]) -> list[str]:
    """Lists the secrets in named texts, to be hidden in other texts too, as in a log that quotes a macro's value."""
    found: dict[str, None] = {}
    for name, text in texts:
        values = [text] if _is_secret(name, text) else (text[start:end] for start, end in _spans(text))
        found |= dict.fromkeys(bare for value in values if len(bare := _bare(value)) >= _SHORTEST_SOUGHT)
    return list(found)[:_MOST_SOUGHT]


def _hidden(text: str) -> str:
    return HIDDEN + f"\n{HIDDEN}" * text.count("\n")


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for sign, shape in _SHAPES:
        if sign in text:
            yield from (found.span(found.lastindex or 0) for found in re.finditer(shape, text))
    done = 0
    for start, end in _hinted_names(text):
        if start >= done and (span := _secret_after(text, start, end)):
            yield span
            done = span[1]


def _hinted_names(text: str) -> list[tuple[int, int]]:
    """Finds the words that may name a secret. A search for plain text is many times quicker than a pattern."""
    # As ASCII, it keeps its length in lower case.
    lower, names = text.encode("ascii", "replace").decode().lower(), set()
    for hint in _HINTS:
        at = lower.find(hint)
        while at >= 0:
            before, after = lower[max(at - _MAX_NAME, 0) : at], lower[at : at + _MAX_NAME]
            end = at + len(after) - len(after.lstrip(_NAME_MARKS))
            names.add((at - len(before) + len(before.rstrip(_NAME_MARKS)), end))
            at = lower.find(hint, end)
    return sorted(names)


def _secret_after(text: str, name_start: int, name_end: int) -> tuple[int, int] | None:
    """Finds the value that a name is given, if it looks like a secret."""
    name, before = text[name_start:name_end], text[max(name_start - _MAX_NAME, 0) : name_start]
    if (certainty := _certainty(name)) == _NO or re.compile(_ALREADY_HIDDEN).match(text, name_end):
        return None
    if before.rstrip().endswith("define"):
        form = _IN_A_MACRO
    elif certainty == _PERHAPS:
        form = _IN_CODE
    elif name.startswith("-"):
        # A key part has one option on each line, whose value may hold spaces.
        form = _IN_AN_OPTION_LINE if before[-1:] in ("", "\n") else _IN_AN_OPTION
        if before.endswith(("'", '"')):
            form = f"{_IN_A_QUOTED_OPTION.format(before[-1])}|{form}"
        form += f"|{_AS_THE_NEXT_ARGUMENT}" if name.startswith("--") else ""
    else:
        form = f"{_IN_AN_OPTION}|{_IN_CODE}" if name.isupper() or certainty == _SURELY else _IN_CODE
    for pattern in (form, _QUOTED_NEARBY) if certainty == _SURELY else (form,):
        if value := re.compile(pattern).match(text, name_end):
            start, end = value.span(value.lastindex or 0)
            # Code such as `api_key = other` names a value, and does not give it.
            if _fits(text[start:end], _PERHAPS if value.lastgroup else certainty):
                return start, end
    return None


def _is_secret(name: str, value: str) -> bool:
    certainty = _certainty(name)
    # A part such as "triton key" is a library's digest.
    return certainty > (_PERHAPS if name.rstrip().endswith(" key") else _NO) and _fits(value, certainty, is_whole=True)


def _fits(value: str, certainty: int, *, is_whole: bool = False) -> bool:
    """Whether a value looks enough like a secret for a name of this certainty."""
    if len(value := _bare(value)) <= _MAX_HARMLESS and re.fullmatch(_HARMLESS, value):
        return False
    if certainty == _SURELY:
        return True
    if re.fullmatch(_PLAIN_NUMBER, value) or (is_whole and value.startswith("xxh3:")):
        return False
    return certainty == _LIKELY or bool(re.fullmatch(r"[\w+/.~@$%^!#=-]{8,}", value) and re.search(_RANDOM, value))


def _bare(value: str) -> str:
    return value.strip("\\\"'() \t\r\n")


@lru_cache(maxsize=4096)
def _certainty(name: str) -> int:
    if len(name) > 2 * _MAX_NAME:
        return _NO
    is_setting = name.isupper() or name.startswith("-")
    words = "_".join(re.findall(r"[A-Z]?[a-z\d]+|[A-Z\d]+(?![a-z])", re.sub(r"^-D", "", name))).lower()
    if re.search(_SURE_NAME, words):
        return _SURELY
    if re.search(_LIKELY_NAME, words) or (is_setting and re.search(_LIKELY_IN_CAPITALS, words)):
        return _LIKELY
    return _PERHAPS if re.search(_POSSIBLE_NAME, words) else _NO
