"""Makes text safe to show: hides secrets, shortens values, and escapes what could steer a terminal."""

from __future__ import annotations

import gc
import re
import reprlib
from collections import deque
from collections.abc import Callable
from dataclasses import is_dataclass
from types import SimpleNamespace

from msgspec import Struct

# The one routine that hides secrets, for pages, logs, events and errors.
#
# Job data chooses the text, so the time must be linear in it. Each repeat in these patterns is bounded,
# cannot fail once it has begun, or ends where the next try would begin.

HIDDEN = "***"
LOOK_AHEAD = 2_400  # characters to read past a cut, so that a secret which it divides is recognised
_SHORT_LOOK_AHEAD = 256  # where a message is being sent
_MOST_RENDERED = 2**24  # characters
_SHOWS_ITS_PARTS = (dict, list, tuple, set, frozenset, deque, BaseException, SimpleNamespace, Struct)

_SECRET_NAME = re.compile(
    r"passw(?:or)?d|passphrase|passcode|pwd|secret|credential|authorization|cookie|sessionid|sessid"
    r"|token(?![a-z])"  # not "tokens", which are counted more often than they are secret
    r"|(?:api|access|account|app|auth|client|encryption|functions|hmac|licen[cs]e|master|private|session"
    r"|shared|signing|ssh|subscription)[-_. ]?key(?!word)"
    r"|(?-i:[A-Z](?<!GROUP)(?<!UNIQUE)(?<!ROUTING)(?<!PRIMARY)(?<!CACHE)(?<!PUBLIC)_KEY\b)",  # STRIPE_KEY
    re.IGNORECASE,
)
# These are also ordinary words, so they count only at the end of a name, or as in SMTP_PASS_PROD.
_SECRET_ENDING = re.compile(
    r"(?:(?<!by)(?<!com)(?<!sur)pass|(?<![a-z])(?:pw|auth|jwt))\d{0,3}(?![\w-])"
    r"|_(?:(?-i:PASS|PW)_|(?:pass|pw)_(?:prod|stag|dev|test|live|old|new|\d))",
    re.IGNORECASE,
)
_HARMLESS_NAME = re.compile(r"(?:Error|Exception|Warning|(?i:[-_](?:count|limit|usage|budget|length|type)))$")
_SECRET_IN_QUERY = re.compile(r"key|sig|(?:[\w-]{0,32}[-_])?signature", re.IGNORECASE)
_HEADER = re.compile(r"(authorization)|cookie", re.IGNORECASE)

_STRING = r"""[bru]?(?:'(?:\\.|[^'\\\n])*+'|"(?:\\.|[^"\\\n])*+")"""
_NAME = re.compile(
    r"(?<![\w-])(?P<name>(?i:(?:api|access|private|secret|signing|encryption)[ .](?=key))?[\w-]++)"
    r"""(?:(?:\\{0,3}["']\]?)?(?P<mark>=(?![=>])|[ \t]{1,32}=(?!=)[ \t]{0,32}+|[ \t]?(?::|=>)[ \t]{0,32}+)"""
    r"""|["'], ?["']value["']: ?"""  # {"name": "DB_PASS", "value": ...}
    rf"""|["'], ?(?={_STRING}[)\]])"""  # a pair, as in a list of headers
    r"|>(?P<element>)(?=[^<>]*+</))"
    r"""|(?<![\w-])(?P<flag>--[\w-]++)(?: |["'], ?)(?!["']?-)"""
)
_QUOTED = re.compile(r"""([bru]?("{3}|'{3}|["']))(?:\\.|(?!\2).)*+\2?""", re.DOTALL)
_ESCAPED = r"""(?:\\(?P<quote>["'])(?:(?!\\(?P=quote))(?:\\\\\\.|.))*+)?"""  # a string within a string
_IN_WORD = r"(?!\\r\\n)\S"  # in the repr of a request, a header ends with a spelt-out line break
_WORD = re.compile(rf"""{_ESCAPED}(?:(?![&,;]["']?[\w-]{{1,64}}+["']?[=:]){_IN_WORD})*+""")
_PARAMETER = rf"""(?:="[^"\n]*+"|{_IN_WORD})*+"""
_CREDENTIALS = re.compile(
    rf"{_ESCAPED}(?:[\w-]{{1,32}} +)?{_PARAMETER}(?:(?<=,) +(?=[\w-]++=){_PARAMETER})*+"
)
_COOKIES = re.compile(
    rf"""{_ESCAPED}(?:="[^"\n]*+"|, \d\d[ -][\w :-]{{1,24}}GMT|(?<=;) +|(?<=,) (?=[\w.-]++=)|{_IN_WORD})*+"""
)
_SCHEME = re.compile(r"(?:Bearer|Basic|Token) +", re.IGNORECASE)
_UP_TO_SEMICOLON = re.compile(r"[^;=\n]{1,256}+(?=;)")
_OPENING = re.compile(r"[\w.]{0,64}+[(\[{]")
_BRACKET = re.compile(rf"{_STRING}|([(\[{{])|([)\]}}])|\\.|['\"].*")
_TAIL = re.compile(r"""[^\s,;&"')}\]]*+""")
_ALREADY_HIDDEN = re.compile(r"\*\*\*[,)}\]]{0,8}(?!\S)")
_TRIVIAL = re.compile(r"(?:True|False|None|true|false|null|\d{1,3})(?![^\s,;)}\]])")

_PASSWORD_IN_URL = re.compile(r"(://[^:/@\s]{0,256}+:)\S{0,2048}@")
_WEB_PORT = re.compile(r"https?://[\w.-]{1,256}:\d{1,5}/")
_PASSWORD_OF_URL = re.compile(r"(://[^:/]*:).*@")
# Secrets that their shape gives away. The group is the text to keep.
_SHAPES = re.compile(
    r"(-----BEGIN [A-Z ]{0,32}PRIVATE KEY[A-Z ]{0,8}-----)(?s:(?!-----END).)*+"
    r"|(://)[\w-]{20,256}+(?=@)"  # a token in the place of a user's name
    r"|(Bearer )[\w.~+/=-]{16,}+"
    r"|(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+"
)
_NEXT_ARGUMENT = r"""(?: |["'], ?)"""  # of a command, as a line or as a list
_IN_COMMAND = re.compile(
    rf"""(?P<kept>(?<![\w-])(?:(?:-[a-z]{{0,4}}u|--(?:proxy-)?user)(?:=|{_NEXT_ARGUMENT})"""  # curl
    r"""(?P<in_quotes>["'])?(?!\d++:)[\w.@\\-]{1,256}+:(?!//)"""
    r"""|(?:mysql|mariadb)[^\n|;]{0,256}?[ "']-p"""
    rf"""|(?:sshpass["',]{{0,2}} ["']?-p|redis-cli[^\n|;]{{0,256}}?[ "']-a){_NEXT_ARGUMENT}))"""
    r"""(?(in_quotes)[^"'\n]++|(?:(?!["'][,\])])(?P<quote>["'])[^"'\n]*+(?P=quote)|[^\s"']++)++)"""
)
_MAY_HOLD_SECRET = re.compile(r"""[:=>]|["'],|-[-pa]|Bearer |eyJ""")


def redact(text: str) -> str:
    """Hides URLs' passwords, private keys, and the value after a name such as `DB_PASS=` or `Cookie:`."""
    if not _MAY_HOLD_SECRET.search(text):
        return text
    text = _SHAPES.sub(rf"\1\2\3{HIDDEN}", text)
    text = _IN_COMMAND.sub(rf"\g<kept>{HIDDEN}", text)
    if "@" in text:
        text = _PASSWORD_IN_URL.sub(_without_password, text)
    parts: list[str] = []
    shown = position = 0
    while found := _NAME.search(text, position):
        position = found.end()
        if _names_secret(found):
            end, replacement = _value(found)
            if end > position:
                parts += text[shown:position], replacement
                shown = position = end
    return "".join([*parts, text[shown:]])


def redact_url(url: str) -> str:
    """As `redact`, for text that is all one URL, so that a password may have any length and any character."""
    address, mark, query = re.sub(r"\s", "%20", url).partition("?")
    return _PASSWORD_OF_URL.sub(rf"\1{HIDDEN}@", address + redact(mark + query))


def is_secret(name: str) -> bool:
    """Whether a value under this key must not be shown."""
    return bool(_SECRET_NAME.search(name) or _SECRET_ENDING.search(name)) and not _HARMLESS_NAME.search(name)


class ShortRepr(reprlib.Repr):
    """Hides the secrets of a value that it shortens, since a cut can part a secret from its name."""

    def repr_str(self, x: str, level: int) -> str:
        return repr(_start_of(x, self.maxstring))

    def repr_instance(self, x: object, level: int) -> str:
        try:
            return f"<{type(x).__name__}>" if _is_huge(x) else _start_of(repr(x), self.maxother)
        except Exception:  # the application's own code
            return f"<{type(x).__name__}>"


def brief(value: object, render: Callable[[object], str] = str, length: int | None = 200) -> str:
    """The start of a user's value or a foreign error. It never fails, and never builds a huge text."""
    try:
        is_unbounded = render in (str, repr) and not (render is str and isinstance(value, str))
        return (ShortRepr().repr if is_unbounded and _is_huge(value) else render)(value)[:length]
    except Exception:  # the application's own code
        return f"<unprintable {type(value).__qualname__}>"


def quoted(value: object) -> str:
    """A user's value, as an error message shows it."""
    return brief(value, repr, 80)


def encodable(text: str) -> str:
    """Spells out each lone surrogate, which UTF-8 cannot hold."""
    return text.encode("utf-8", "backslashreplace").decode()


def _is_huge(value: object) -> bool:
    """A part that the value holds many times is written out each time, so a small value can be huge."""
    room, pending = _MOST_RENDERED, [value]
    while pending and room > 0:
        item = pending.pop()
        if isinstance(item, (str, bytes, bytearray)):
            room -= len(item)
        elif isinstance(item, _SHOWS_ITS_PARTS) or (is_dataclass(item) and not isinstance(item, type)):
            parts = [*item, *item.values()] if isinstance(item, dict) else _parts_of(item)
            pending += parts
            room -= 100 * len(parts)  # which also bounds the time that this takes
    return room <= 0


def _parts_of(value: object) -> list[object]:
    return list(value.args) if isinstance(value, BaseException) else gc.get_referents(value)


def _start_of(text: str, length: int) -> str:
    return text if len(text) <= length else f"{redact(text[: length + _SHORT_LOOK_AHEAD])[:length]}..."


def _without_password(found: re.Match[str]) -> str:
    """`http://host:80/@ada` has a port and a path, and no password."""
    start = found.start()
    is_port = any(_WEB_PORT.match(found.string, max(start - back, 0)) for back in (4, 5))
    return found[0] if is_port and "://" not in found[0][3:] else f"{found[1]}{HIDDEN}@"


def _names_secret(found: re.Match[str]) -> bool:
    text, name, mark = found.string, found["name"] or found["flag"], found["mark"] or ""
    before = text[max(found.start() - 1, 0) : found.start()]
    if mark == "=" and before in ("?", "&") and _SECRET_IN_QUERY.fullmatch(name):
        return True
    if not is_secret(name) or _ALREADY_HIDDEN.match(text, found.end()):
        return False
    if found["element"] is not None and before == "/":  # a closing tag
        return False
    if _SECRET_NAME.search(name):
        return True
    is_prose = name.lower() in ("pass", "auth") and ":" in mark and before not in ("'", '"')
    return not is_prose and not _TRIVIAL.match(text, found.end())


def _value(found: re.Match[str]) -> tuple[int, str]:
    """Where the value after a secret's name ends, and what to show in its place."""
    text, start = found.string, found.end()
    if found["element"] is not None:
        return text.index("<", start), HIDDEN
    if string := _QUOTED.match(text, start):
        return string.end(), f"{string[1]}{HIDDEN}{string[2]}"
    if _OPENING.match(text, start):
        return _after_brackets(text, start), HIDDEN
    if header := _HEADER.search(found["name"] or found["flag"]):
        return _end(_CREDENTIALS if header[1] else _COOKIES, text, start), HIDDEN
    end = _end(_WORD, text, _end(_SCHEME, text, start))
    if found["mark"] == "=" and text.endswith(";", 0, found.start()):  # a connection string allows spaces
        end = max(end, _end(_UP_TO_SEMICOLON, text, start))
    return end, HIDDEN


def _after_brackets(text: str, start: int) -> int:
    """A value that was cut off before its closing bracket takes the rest of the text."""
    depth = 0
    for each in _BRACKET.finditer(text, start):
        depth += bool(each[1]) - bool(each[2])
        if each[2] and not depth:
            return _end(_TAIL, text, each.end())
    return len(text)


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start


# Control characters, those that reverse the direction of text, and lone surrogates.
_ACTIVE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_LINES, _IN_ONE_LINE = re.compile(f"[{_ACTIVE}]"), re.compile(rf"[\t\n{_ACTIVE}]")


def inert(text: str, keep_lines: bool = False) -> str:
    """Spells out each character that a terminal would obey, as in `\\x1b`."""
    return (_IN_LINES if keep_lines else _IN_ONE_LINE).sub(lambda found: ascii(found[0])[1:-1], text)
