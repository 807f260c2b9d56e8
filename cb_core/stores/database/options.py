"""The options in a database's URL. Each library spells them in its own way.

An unknown one is refused, since it may have been meant to turn on TLS.
"""

from cb_core.stores.sql_connection import CONNECT_SECONDS
from cb_core.util import values

_LIBPQ = {
    *("application_name", "channel_binding", "connect_timeout", "fallback_application_name"),
    *("gssdelegation", "gssencmode", "gsslib", "hostaddr", "keepalives", "keepalives_count"),
    *("keepalives_idle", "keepalives_interval", "krbsrvname", "load_balance_hosts", "options"),
    *("max_protocol_version", "min_protocol_version", "passfile", "require_auth", "requirepeer"),
    *("service", "ssl_max_protocol_version", "ssl_min_protocol_version", "sslcert"),
    *("sslcertmode", "sslcompression", "sslcrl", "sslcrldir", "sslkey", "sslmode"),
    *("sslnegotiation", "sslpassword", "sslrootcert", "sslsni", "target_session_attrs"),
    "tcp_user_timeout",
}
_MYSQL = {"connect_timeout", "read_default_file", "ssl_ca", "ssl_cert", "ssl_key", "ssl_mode"}
_MYSQL_SPELLINGS = {"sslca": "ssl_ca", "sslrootcert": "ssl_ca"}
# These set up an application's pool, statement cache or text. Ours need none of them.
_IGNORED = {
    *("async_fallback", "binary_prefix", "charset", "client_encoding", "collation", "encoding"),
    *("connection_limit", "pgbouncer", "pool", "pool_timeout", "prepare_threshold", "reconnect"),
    *("prepared_statement_cache_size", "read_timeout", "statement_cache_size", "supa"),
    *("use_unicode", "write_timeout"),
}
# PostgreSQL's word for each use of TLS, and MySQL's.
_TLS_MODES = {
    "disable": "DISABLED",
    "allow": "PREFERRED",
    "prefer": "PREFERRED",
    "require": "REQUIRED",
    "verify-ca": "VERIFY_CA",
    "verify-full": "VERIFY_IDENTITY",
}
_TLS_WORDS = {
    **{mysql.lower().replace("_", "-"): mode for mode, mysql in _TLS_MODES.items()},
    **{mode: mode for mode in _TLS_MODES},
    **dict.fromkeys(("true", "1", "on", "yes"), "require"),
    **dict.fromkeys(("false", "0", "off", "no"), "disable"),
    '{"rejectunauthorized":true}': "verify-full",
}


def read_options(vendor: str, given: dict[str, str], *, quotes_names: bool) -> dict[str, str]:
    """Return them as libpq or MySQL's client names them, or raise `ValueError`."""
    options = {key: value for key, value in given.items() if key not in _IGNORED}
    seconds = options.get("connect_timeout", str(CONNECT_SECONDS))
    if not seconds.isdecimal():
        raise ValueError("the URL's connect_timeout must be a whole number of seconds")
    options["connect_timeout"] = str(int(seconds) or CONNECT_SECONDS)  # 0 would be no limit.
    mode = _take_tls_mode(options)
    if vendor == "mysql":
        options = {_MYSQL_SPELLINGS.get(key, key): value for key, value in options.items()}
        options["ssl_mode"] = _TLS_MODES[_mysql_tls_mode(options, mode)]
    elif options.pop("schema", "public") != "public":
        raise ValueError("name a schema as in ?options=-csearch_path%3Dname")
    elif mode:
        options["sslmode"] = mode
    if unknown := options.keys() - (_MYSQL if vendor == "mysql" else _LIBPQ):
        shown = f" {min(unknown)!r}" if quotes_names else ""
        raise ValueError(f"the URL has an unknown option{shown}")
    return options


def _take_tls_mode(options: dict[str, str]) -> str | None:
    """Of several that are given, the strictest counts."""
    words = [options.pop(key) for key in ("sslmode", "ssl_mode", "ssl") if key in options]
    try:
        modes = [_TLS_WORDS[word.lower().replace("_", "-").replace(" ", "")] for word in words]
    except KeyError:
        raise ValueError(f"the URL's sslmode must be one of {', '.join(_TLS_MODES)}") from None
    return max(modes, key=list(_TLS_MODES).index, default=None)


def _mysql_tls_mode(options: dict[str, str], mode: str | None) -> str:
    """Also take PyMySQL's flags, each of which may ask for more than the mode does."""

    def take_flag(key: str, default: bool = False) -> bool:
        try:
            return values.flag(options.pop(key, str(default)).lower())
        except ValueError:
            raise ValueError(f"the URL's {key} must be true or false") from None

    wishes = [mode] if mode else []
    # With a CA and no mode, SQLAlchemy has PyMySQL check the host's name too.
    checks_name = take_flag("ssl_check_hostname", "ssl_ca" in options and not mode)
    is_strict = options.get("sslaccept") == "strict" and options.pop("sslaccept")
    if take_flag("ssl_verify_identity") or checks_name or is_strict:
        wishes.append("verify-full")
    if take_flag("ssl_verify_cert") or ("ssl_ca" in options and mode != "disable"):
        wishes.append("verify-ca")
    if "ssl_cert" in options and not mode:
        wishes.append("require")
    if take_flag("ssl_disabled"):
        wishes.append("disable")
    return max(wishes, key=list(_TLS_MODES).index, default="prefer")
