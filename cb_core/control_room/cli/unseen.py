"""What `doctor` cannot see. These are notes and not problems: a library may be installed unused."""

import os
import sys
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path

from cb_core.outgoing import hooks
from cb_core.stores import Store
from cb_core.util.text import covers

# For each scheme of OUTGOING, the libraries that show a use for it. HTTP's is empty.
_HOOKABLE = {
    "": ("aiohttp", "httpx", "httpx2", "requests", "urllib3"),
    "redis": ("redis", "valkey"),
    "postgresql": ("asyncpg", "psycopg", "psycopg2"),
    "mysql": ("MySQLdb", "pymysql"),
    "smtp": ("smtplib",),
}
_UNHOOKABLE = (
    *("amqp", "confluent_kafka", "curl_cffi", "grpc", "kafka", "ldap3", "paramiko"),
    *("pika", "pycurl", "pylibmc", "pymemcache", "pymongo"),
)
_ONLY_IF_LOADED = ("amqp", "smtplib")  # They come with Celery and with Python.

# Docker's and Podman's marks, and the variables of Heroku, ECS, Fly, Cloud Run and Render.
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = (
    *("DYNO", "ECS_CONTAINER_METADATA_URI_V4", "FLY_MACHINE_ID", "K_SERVICE", "RENDER"),
)


def notes(store: Store, called: Collection[str]) -> Iterator[str]:
    """`called` has the names of the breakers that have had calls."""
    for outgoing in hooks.in_force if called else ():
        for pattern, protection in outgoing._patterns.items():
            is_for_servers = pattern.scheme and protection and not protection.name
            if is_for_servers and not any(covers(f"*{pattern}", name) for name in called):
                yield f'No call has matched "{pattern}". Its host must be as the client names it.'
    covered = {scheme for outgoing in hooks.in_force for scheme in outgoing.schemes}
    for scheme, libraries in _HOOKABLE.items():
        if scheme not in covered and (found := _present(libraries)):
            every = f"{scheme}://*" if scheme else "*"
            yield f'No pattern covers {found}. If you use it, add "{every}" to OUTGOING.'
    if found := _present(_UNHOOKABLE):
        yield (
            f"No pattern can cover {found}. Give such a client its own timeout, and put "
            '@breakers.protect("name") on the functions that call it.'
        )
    if store.is_for_one_host and not store.caveat() and _is_in_a_container():
        yield (
            f"This is a container, and no other one can share {store}. If several run the "
            "service, a switch reaches only this one: set the store to a postgresql://, mysql:// "
            "or redis:// URL."
        )


def _present(libraries: tuple[str, ...]) -> str:
    return ", ".join(
        name
        for name in libraries
        if name in sys.modules or (name not in _ONLY_IF_LOADED and find_spec(name))
    )


def _is_in_a_container() -> bool:
    is_marked = any(Path(each).exists() for each in _CONTAINER_FILES)
    return is_marked or any(each in os.environ for each in _CONTAINER_VARIABLES)
