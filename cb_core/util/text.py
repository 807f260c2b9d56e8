"""Rules for text that reaches a store, a page or a log: names, reasons and error descriptions."""

import inspect
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlsplit

from cb_core.errors import ConfigError

MAX_NAME = 200
MAX_GROUP = 100  # So that there is room for a host or a key after it.
MAX_NOTE = 500
MAX_DESCRIPTION = 300
# The breaker of `max_queue_time`. It stands before a whole site, so no pattern covers it.
REQUEST_QUEUE = "(request queue)"

_URL = re.compile(r"\b[a-z][a-z0-9+.-]{0,20}://\S*", re.IGNORECASE)
_LONG_TOKEN = r"(?<![\w-])(?=[\w-]*\d)[\w-]{32,}"
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SECRETS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"\b(url: )/\S*", r"\1[hidden]"),  # urllib3 names the path without the host.
        (r"(?<!\S)\S*\?\S+=\S*", "[hidden]"),
        (r"""((?:authorization|cookie|header value)["']?\s*[=:,]\s*).*""", r"\1[hidden]"),
        (r"\b(bearer|basic) [\w.~+/=-]{8,}", r"\1 [hidden]"),
        (
            r"""((?:pass(?:w(?:or)?d|phrase)?|pwd|secret|token|signature"""
            r"""|(?:api|access|secret|private)[ _-]?key)(?:["']?\s*[=:]|["'],)\s*)"""
            r"""(?:"[^"]*"|'[^']*'|\S+)""",
            r"\1[hidden]",
        ),
        (r"\b[a-z]{2}_(?:live|test)_\S+", "[hidden]"),
        (_LONG_TOKEN, "[hidden]"),
        (r"\b\d(?:[ -]?\d){12,18}\b", "[hidden]"),  # A card number.
    ]
]


def clean_name(name: object, *, pattern: bool = False) -> str:
    """Return a breaker's name, or with `pattern` a name pattern, as it is keyed."""
    if not isinstance(name, str):
        raise ConfigError(f"A breaker's name must be text, not {type(name).__name__}.")
    cleaned = unicodedata.normalize("NFC", name.strip().casefold())
    if not cleaned:
        problem = "it is empty"
    elif len(cleaned) > MAX_NAME:
        problem = f"it has {len(cleaned)} characters and the limit is {MAX_NAME}"
    elif not cleaned.isprintable():
        problem = "it has a character that cannot be printed"
    elif "*" in cleaned and not pattern:
        problem = "'*' is kept for patterns"
    else:
        return cleaned
    raise ConfigError(f"Invalid breaker name {quoted(name)}: {problem}.")


def matches(pattern: str, name: str) -> bool:
    """Tell whether `name` fits `pattern`, in which only `*` is special."""
    first, *rest = pattern.split("*")
    if not rest:
        return name == first
    if not name.startswith(first):
        return False
    position = len(first)
    for part in rest[:-1]:
        position = name.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return name[position:].endswith(rest[-1])


def clean_note(field: str, text: object) -> str:
    """Return an operator's reason, or a label such as a host's name, as one printable line."""
    if not isinstance(text, str):
        raise ConfigError(f"Invalid {field}: it must be text, not {type(text).__name__}.")
    if len(text) > MAX_NOTE:
        raise ConfigError(
            f"Invalid {field}: it has {len(text)} characters and the limit is {MAX_NOTE}."
        )
    return one_line(text)


def one_line(text: str) -> str:
    """Fold white space and escape whatever a terminal or a log would not show as it is."""
    text = " ".join(text.split())
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def scrub(text: str, most: int = MAX_DESCRIPTION, *, keep_uuids: bool = False) -> str:
    """Return `text` as one short line, without the usual shapes of a secret."""
    return _scrub(text[: 4 * most], most, keep_uuids)


@lru_cache(64)  # It is slow, and a failing dependency repeats itself.
def _scrub(text: str, most: int, keep_uuids: bool) -> str:
    text = _URL.sub(_origin, one_line(text))
    for pattern, replacement in _SECRETS:
        spares = keep_uuids and pattern.pattern == _LONG_TOKEN
        text = pattern.sub(_unless_uuid if spares else replacement, text)
    return text if len(text) <= most else text[: most - 3] + "..."


def _unless_uuid(match: re.Match[str]) -> str:
    return match[0] if _UUID.fullmatch(match[0]) else "[hidden]"


def _origin(match: re.Match[str]) -> str:
    scheme, _, rest = match[0].partition("://")
    try:
        authority = urlsplit(match[0]).netloc
    except ValueError:
        authority = ""
    host = authority.rpartition("@")[2]
    # An "@" past the authority may end a password that has a "/" in it.
    if "@" in rest[len(authority) :] or not re.fullmatch(r"(?:[\w.*-]+|\[.+])(?::\d+)?\W*", host):
        host = "[hidden]"
    return f"{scheme}://{host}"


def type_and_text(error: BaseException) -> str:
    """Describe a fault of our own store, files or imports. Never use it on a protected call's."""
    try:
        message = scrub(str(error))
    except Exception:
        message = ""  # A broken __str__ must not replace the caller's exception.
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def place_of(fn: object) -> str:
    """Name a callable, with the module and line that define it."""
    while isinstance(fn, partial):
        fn = fn.func
    named: Any = fn if hasattr(fn, "__qualname__") else type(fn)
    code = getattr(inspect.unwrap(named), "__code__", None)
    line = f" (line {code.co_firstlineno})" if code else ""
    return one_line(f"{getattr(named, '__module__', '?')}.{named.__qualname__}{line}")[:MAX_NAME]


@lru_cache(1024)
def key_of(text: str) -> int:
    """Return a number that stands for the text in every process, and is never 0."""
    from hashlib import blake2b  # It is slow to import.

    digest = blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True) | 1


def quoted(value: object) -> str:
    """Show a value in an error message."""
    return scrub(repr(value))


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.0) -> str | None:
    """Return the valid name that `name` most resembles."""
    import difflib  # It is slow to import, and only mistakes need it.

    close = difflib.get_close_matches(name[:MAX_NAME], list(valid), n=1, cutoff=cutoff)
    return close[0] if close else None


def hint(name: str, known: Iterable[str]) -> str:
    closest = nearest(name, known, cutoff=0.6)
    return f" Did you mean {closest!r}?" if closest else ""


# A host's breaker is named `host:port`. A name without the port stands for each of its ports.

# Redis, a database or a mail server has its scheme before that.
SERVER_SCHEMES = {
    "redis": ("rediss", "valkey", "valkeys"),  # Each with its other spellings.
    "postgresql": ("postgres",),
    "mysql": ("mariadb",),
    "smtp": ("smtps",),
}
_SERVER = re.compile(rf"({'|'.join(SERVER_SCHEMES)})://(/[^@?]*|[^/@?#]*)")
_HOST_IN_URL = re.compile(r"[a-z][a-z0-9+.-]*://(?:[^/?#]*@)?(\[[\da-f:.]+]|[\w.*-]*)")


def server_scheme(spelling: str) -> str:
    """Return the scheme that names such servers' breakers, or "" if it is not one of them."""
    word = spelling.partition("+")[0].casefold()
    return next((name for name, others in SERVER_SCHEMES.items() if word in (name, *others)), "")


def may_be_a_host(name: str) -> bool:
    """Tell whether it ends in a host without a port. A plain word, as in shard:1, is not one."""
    last = name.rpartition("/")[2]
    has_a_hosts_form = "." in last or last == "localhost" or _SERVER.fullmatch(name)
    return bool(has_a_hosts_form and ":" not in last) or last.endswith("]")


def without_port(name: str) -> str:
    """Return the name of a host's breaker without its port, or "" for any other name."""
    host, _, port = name.rpartition(":")
    return host if port.isdecimal() and may_be_a_host(host) else ""


def covers(pattern: str, name: str) -> bool:
    """Tell whether a name or pattern stands for this breaker."""
    if name == REQUEST_QUEUE:
        return pattern == name
    return matches(pattern, name) or bool((host := without_port(name)) and matches(pattern, host))


def refuse_url(name: str) -> None:
    """Raise `ConfigError` if it is a URL. Only its host is shown, as the rest may be a secret."""
    if (found := _HOST_IN_URL.match(name)) and not _SERVER.fullmatch(name):
        # A later "@" may end a password that has a "/" in it.
        host = "api.example.com" if "@" in name[found.end() :] else found[1]
        if scheme := server_scheme(name.partition("://")[0]):
            raise ConfigError(
                f"A server's breaker has only its scheme, host and port. Write it as in "
                f"{f'{scheme}://{host}'!r}."
            )
        raise ConfigError(
            f"A host's breaker has the host's name, not a URL. Write it as in {host!r}, with a "
            "port after it if only one port is meant."
        )
