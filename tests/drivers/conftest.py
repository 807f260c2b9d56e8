from contextlib import ExitStack, closing

import pytest

from tests.drivers import clients
from tests.support import servers
from tests.support.proxy import proxy
from tests.support.smtp import Smtp

EVERY_SERVER = {f"{scheme}://*": {} for scheme in ("redis", "postgresql", "mysql", "smtp")}
DATABASES = [
    *("postgresql+psycopg", "postgresql+psycopg2", "postgresql+asyncpg", "mysql+pymysql"),
    *("postgresql django", "mysql django"),
]
REDIS = ["redis", "valkey", "redis async", "valkey async"]
DRIVERS = [*REDIS, *DATABASES, "smtp"]


@pytest.fixture(scope="session")
def postgresql():
    with servers.postgresql() as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    with servers.mariadb() as server:
        yield server


@pytest.fixture
def smtp():
    server = Smtp()
    server.start()
    yield server
    server.stop()


@pytest.fixture
def connect(request, django_db_blocker):
    """Make a client. It goes through a proxy, its `line`, which a test can cut."""

    def connect(kind, **options):
        scheme = kind.replace("+", " ").split()[0]
        server = request.getfixturevalue("redis_server" if kind in REDIS else scheme)
        line = stack.enter_context(proxy(server.port))
        if kind in REDIS:
            client = (clients.AsyncRedis if "async" in kind else clients.Redis)(scheme, line.port)
        elif kind == "smtp":
            client = clients.Mail(line.port)
        elif "django" in kind:
            client = clients.Django(server.database | {"PORT": line.port}, **options)
        else:
            make = clients.AsyncAlchemy if "async" in kind else clients.Alchemy
            client = make(kind, server.database | {"PORT": line.port}, **options)
        client.line, client.server = line, server
        return stack.enter_context(closing(client))

    with django_db_blocker.unblock(), ExitStack() as stack:
        yield connect


@pytest.fixture
def outgoing(breakers):
    with breakers.instrument(EVERY_SERVER):
        yield breakers.control


def cut(client):
    """Its server takes connections and drops them, as behind a load balancer."""
    client.line.target = servers.free_port()
    client.line.forget_connections()


def mend(client):
    client.line.target = client.server.port
