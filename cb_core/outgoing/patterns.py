"""Read the patterns of `OUTGOING`: a host, perhaps with a port, and a path or a scheme."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from cb_core.errors import ConfigError
from cb_core.outgoing.request import clean_host
from cb_core.util.text import MAX_NAME, matches, one_line, quoted, server_scheme

_ADDRESS = re.compile(r"(\[[\da-f:.*]+]|[\w.*-]+)(?:\s*:\s*([\d*]{1,5}))?")
_NETWORK = re.compile(r"(\d+(\.\d+){3}|\[.*])/\d{1,3}")  # As in 10.0.0.0/8.
_LONGEST = 300


class Server(NamedTuple):
    """One that a driver talks to. Its text is its breaker's name."""

    scheme: str
    host: str  # Or the path of its socket.
    port: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}:{self.port}".removesuffix(":")


@lru_cache(1000)
def server_at(scheme: str, host: object, port: object) -> Server:
    """Take a host and a port as a driver's settings have them."""
    text = one_line(str(host or "localhost")).casefold()[:MAX_NAME]
    is_ipv6 = text.count(":") > 1 and not text.startswith(("[", "/"))
    return Server(scheme, f"[{text}]" if is_ipv6 else text.rstrip("."), str(port or "").strip())


class Pattern(NamedTuple):
    address: str  # As `host:port`.
    path: str  # Without percent-escapes. It is empty if every path fits.
    scheme: str = ""  # Of a driver. It is empty for HTTP.

    def __str__(self) -> str:
        return (self.scheme and f"{self.scheme}://") + self.address.removesuffix(":*") + self.path

    @property
    def is_one_host(self) -> bool:
        return "*" not in self.address.rpartition(":")[0]

    @property
    def suffix(self) -> str:
        """What follows the host and port in its breakers' names, which cannot hold `*`."""
        return self.path.replace("*", "...").casefold()

    def covers(self, other: "Pattern") -> bool:
        """Tell whether it fits every request that the other does."""
        fits_the_host = self.scheme == other.scheme and matches(self.address, other.address)
        return fits_the_host and matches(self.path or "*", other.path or "/*")

    def fits(self, server: Server) -> bool:
        return self.scheme == server.scheme and matches(self.address, ":".join(server[1:]))

    def is_namesake_of(self, other: "Pattern") -> bool:
        """Tell whether the two would give different paths of one host the same breaker."""
        share_a_host = matches(self.address, other.address) or matches(other.address, self.address)
        return share_a_host and self.path != other.path and self.suffix == other.suffix


def read_pattern(given: object) -> Pattern:
    text = given.strip() if isinstance(given, str) else ""
    scheme, text = _split_scheme(text)
    address, slash, rest = text.partition("/")
    path = slash + rest
    if "@" in (text if scheme else address):
        raise ConfigError("A pattern has no user or password. Begin it with the host.")
    if "?" in text or "#" in text:
        raise ConfigError("A pattern has no query or fragment. End it with the host or the path.")
    if scheme and path:
        raise ConfigError(
            f"A breaker covers a whole server. End the pattern with its host or port, or write "
            f"{scheme}://* for every server, also those on Unix sockets."
        )
    found = _ADDRESS.fullmatch(address.casefold()) if len(text) < _LONGEST else None
    if not (found and found[1].strip(".")) or re.search(r"\s", path):
        raise ConfigError(
            "A pattern is one host, perhaps with a path, such as api.example.com/search*, "
            "*.example.com:8443 or [::1]."
        )
    host, port = found[1], found[2] or "*"
    if host.startswith("."):
        raise ConfigError(f"For its subdomains, write *{host}.")
    if port.isdecimal() and not 0 < int(port) < 2**16:
        raise ConfigError("A port is from 1 to 65535.")
    if path == "/":
        raise ConfigError("For the whole host, leave out the slash.")
    if _NETWORK.fullmatch(text):
        raise ConfigError("For a range of addresses, use *, as in 10.*.")
    address = f"{clean_host(host)}:{int(port) if port.isdecimal() else port}"
    return Pattern(address, "" if path == "/*" else unquote(path), scheme)


def _split_scheme(text: str) -> tuple[str, str]:
    if not (found := re.match(r"([^/]*)://", text)):
        if scheme := server_scheme(text.rstrip(":*")):
            raise ConfigError(
                f"For every such server, write {scheme}://*. For an HTTP host of this name, add "
                "its port."
            )
        return "", text
    if scheme := server_scheme(found[1]):
        return scheme, text[found.end() :]
    raise ConfigError(
        "A pattern for HTTP has no scheme. Give only the host, its port and a path. Other servers "
        "begin with redis://, postgresql://, mysql:// or smtp://."
    )


def shown_safely(given: object) -> str:
    """Show a pattern that cannot be read, without what may be a password, a path or a query."""
    if not isinstance(given, str):
        return quoted(given)
    return quoted(re.split("[/?#]", given.rpartition("@")[2].split("://")[-1])[0])
