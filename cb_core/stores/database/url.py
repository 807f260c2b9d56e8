"""Read a database's URL, as hosting platforms and SQLAlchemy write it.

No message quotes the URL: in a malformed one, any part may be a piece of the password.
"""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote

from cb_core.errors import ConfigError
from cb_core.stores.base import DATABASE_SCHEMES
from cb_core.stores.database.options import read_options
from cb_core.stores.sql_connection import DEFAULT_PORTS, database_identity

_URL = re.compile(
    r"(?P<scheme>\w+)(?:\+(?P<driver>\w*))?://"
    r"(?:(?P<user>[^:/?#]*)(?::(?P<password>[^/?#]*))?@)?"
    r"(?P<hosts>[^/?#@]*)(?:/(?P<name>[^/?#@]*)/?)?(?:\?(?P<query>[^#@]*))?"
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^]]+)]|(?P<name>[^:\[\]]*))(?::(?P<port>[0-9]*))?")
_TITLES = {"postgresql": "PostgreSQL", "mysql": "MySQL"}


@dataclass(frozen=True, repr=False)
class Url:
    """What it leaves empty, the driver takes from its defaults, such as PGHOST."""

    vendor: str  # As Django names it.
    driver: str  # As SQLAlchemy names it.
    user: str
    password: str
    host: str  # Or a socket's path. PostgreSQL takes several, with commas between them,
    port: str  # and as many ports.
    name: str
    options: dict[str, str]

    def __str__(self) -> str:
        place = f"{self.host or 'localhost'}:{self.port or DEFAULT_PORTS[self.vendor]}"
        return f"the {_TITLES[self.vendor]} database {self.name or self.user!r} at {place}"

    @property
    def identity(self) -> str:
        return database_identity(self.vendor, self.host, self.port, self.name)


def read_url(text: str, option: str) -> Url:
    try:
        return _read(text.strip())
    except ValueError as error:
        raise ConfigError(f"Invalid {option}: {error}.") from None


def _read(text: str) -> Url:
    if not (parts := _URL.fullmatch(text)):
        raise ValueError(
            "expected a URL such as postgresql://user:password@host:5432/name. In a password or "
            "an option, / ? # and @ must be percent-encoded"
        )
    if parts["password"] == "***":
        raise ValueError(
            "the URL has *** for its password, which is what str() makes of SQLAlchemy's URL. "
            "Pass the URL object itself"
        )
    vendor = DATABASE_SCHEMES[parts["scheme"].lower()]
    pairs = [
        (key.strip().lower().replace("-", "_"), value)
        for key, value in parse_qsl(parts["query"] or "")
    ]
    query = dict(pairs)

    def take(part: str, *keys: str) -> str:
        """An option wins over the part of the URL that means the same."""
        given = [query.pop(key) for key in keys if key in query]
        return given[0] if given else unquote(parts[part] or "")

    user, password = take("user", "user"), take("password", "password", "passwd")
    name = take("name", "dbname", "database", "db")
    # SQLAlchemy repeats the option `host` for each server of a cluster.
    hosts = ",".join(value for key, value in pairs if key == "host") or parts["hosts"]
    host, port = _hosts_and_ports(hosts)
    if "host" in query and not port:
        port = _hosts_and_ports(parts["hosts"])[1]
    port = query.pop("port", port)
    query.pop("host", None)
    if not all(re.fullmatch(r"[0-9]{0,5}", p) and int(p or 1) < 65536 for p in port.split(",")):
        raise ValueError("the URL's port must be a number up to 65535")
    if vendor == "mysql":
        host = query.pop("unix_socket", "") or query.pop("socket", "") or host
        if not name or "," in host + port:
            raise ValueError("expected one host and a database, as in mysql://user@host/name")
    # After a password with a bare & in it, an option's name may be a piece of that.
    options = read_options(vendor, query, quotes_names=not any("pass" in key for key, _ in pairs))
    return Url(vendor, (parts["driver"] or "").lower(), user, password, host, port, name, options)


def _hosts_and_ports(text: str) -> tuple[str, str]:
    hosts, ports = [], []
    for each in text.split(","):
        if each.startswith("/") and not re.search(r":[0-9]+$", each):  # A path may have colons.
            host, port = each, ""
        elif found := _HOST.fullmatch(each):
            host, port = unquote(found["ipv6"] or found["name"]), found["port"] or ""
        else:
            raise ValueError("the URL has a bad host or port")
        hosts.append(host)
        ports.append(port)
    return ",".join(hosts), ",".join(ports) if any(ports) else ""
