"""A store by URL, on a server that restarts, freezes, or lets its user do little."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from urllib.parse import quote

import pymysql
import pytest

from cb_core import Parked, Replayed, StoreError, park
from cb_core.stores import open_store
from cb_core.stores.base import Revision
from cb_core.stores.database import parking, pool
from tests.stores.conftest import empty_url, execute
from tests.stores.test_orm import SESSIONS
from tests.stores.test_parking import row
from tests.stores.test_parking_faults import check_a_freeze, park_error, parks, refused_mail
from tests.support import servers
from tests.support.calls import eventually
from tests.support.mail import Mail
from tests.support.projects import script
from tests.support.proxy import proxy

pytestmark = pytest.mark.slow

# With it no other thread reads the store, and takes a connection that a test counts on.
UNORDERED = park(order_by=None)
COMMAND = "import sys, cb_core.control_room.cli as cli; sys.exit(cli.main())"
PASSWORD = "hunter2 @/ë"


@pytest.fixture(scope="module")
def server_of():
    """Servers that no other module uses, since these tests stop them."""
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(getattr(servers, name)()))


@pytest.fixture(params=["postgresql", "psycopg2", "mariadb"])
def kind(request):
    return request.param


@pytest.fixture
def server(kind, server_of):
    return server_of("postgresql" if kind == "psycopg2" else kind)


@pytest.fixture
def url(request, kind):
    plain = empty_url(request, "postgresql" if kind == "psycopg2" else kind)
    return plain.replace("://", "+psycopg2://") if kind == "psycopg2" else plain


def connections_to(url):
    return execute(url, SESSIONS["mysql" if url.startswith("mysql") else "postgresql"])[0][0] - 1


def close_idle_connections(url, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    eventually(lambda: connections_to(url) == 0)


@pytest.mark.parametrize("is_connected", [True, False])
def test_a_frozen_server_holds_up_one_call(server, url, make_registry, monkeypatch, is_connected):
    monkeypatch.setattr(parking, "CALLER_SECONDS", 2)
    store = open_store(f"{url}?connect_timeout=2")
    mail = Mail(make_registry(park_store=store), UNORDERED)
    mail.control.force_open("mail")
    assert isinstance(mail.send("before"), Parked)
    if not is_connected:
        store.close()
    check_a_freeze(server, mail, is_sent=is_connected)


@pytest.mark.parametrize("kind", ["pgbouncer"])
def test_a_server_frozen_behind_pgbouncer_holds_up_one_call(
    server, url, make_registry, monkeypatch
):
    monkeypatch.setattr(parking, "CALLER_SECONDS", 2)
    check_a_freeze(server.behind, refused_mail(make_registry, url), is_sent=True)


def test_a_stopped_server_stores_nothing_and_the_first_call_after_it_is_parked(
    server, url, make_registry
):
    mail = Mail(make_registry(park_store=url), UNORDERED)
    mail.control.force_open("mail")
    mail.send("before")
    server.kill()
    try:
        assert park_error(mail, "ann").id is None
    finally:
        server.start()
    eventually(lambda: parks(mail, "after"))
    server.kill()
    server.start()
    assert isinstance(mail.send("again"), Parked)
    assert mail.queue() == ["before", "after", "again"]


@pytest.mark.parametrize("fault", ["forget_connections", "lose_replies"])
def test_a_call_on_a_connection_that_breaks_is_stored_once(server, url, fault):
    with (
        proxy(server.port) as between,
        closing(open_store(url.replace(f":{server.port}", f":{between.port}"))) as store,
    ):
        store.parking().add(row(1, call="a"))
        getattr(between, fault)()
        store.parking().add(row(2, call="b"))
        assert (store.parking().count("pay"), len(between.relays)) == (2, 2)


def test_many_threads_share_a_few_connections_which_close_when_idle(url, monkeypatch):
    close_idle_connections(url, monkeypatch)
    monkeypatch.setattr(parking, "CALLER_SECONDS", 60)
    monkeypatch.setattr(pool, "IDLE_SECONDS", 60)
    store = open_store(url).parking()
    store.count("pay")
    with ThreadPoolExecutor(50) as threads:
        list(threads.map(lambda number: store.add(row(number, call="")), range(1, 301)))
    assert (store.count("pay"), 1 <= connections_to(url) <= 4) == (300, True)
    close_idle_connections(url, monkeypatch)
    eventually(lambda: not store._for_callers.get()._keeper.is_running)


def test_closing_the_registry_ends_its_connections(url, make_registry, monkeypatch):
    close_idle_connections(url, monkeypatch)
    monkeypatch.setattr(pool, "IDLE_SECONDS", 600)
    mail = Mail(breakers := make_registry(url))
    mail.park("ann")
    assert mail.control.replay() == Replayed(delivered=1)
    breakers.close()
    eventually(lambda: connections_to(url) == 0)


def test_a_thread_that_gets_no_connection_is_told_so_and_takes_none_later():
    connections = pool.Pool(open_store("postgres://db/shop")._database, 1, 0.01)
    with connections.connection() as first, pytest.raises(StoreError, match="no connection"):
        connections.connection().__enter__()
    with connections.connection() as second:
        assert second is first


FORKS = """
import sys
if sys.argv[2] == "gevent":
    from gevent import monkey; monkey.patch_all()
import os, threading
from cb_core import Registry, park

breakers = Registry(sys.argv[1], max_store_wait=30)
send = breakers.protect("mail", fallback=park(name="send"))(lambda number: None)
breakers.control.force_open("mail")

def send_many():
    threads = [threading.Thread(target=send, args=[number]) for number in range(20)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

send_many()
child = os.fork()
send_many()
if not child:
    breakers.close()
    os._exit(0)
os.waitpid(child, 0)
send_many()
print(breakers.control.backlog()[0].waiting)
"""


@pytest.mark.parametrize("threads", ["real", "gevent"])
def test_a_parent_and_its_child_park_at_once(url, threads):
    done = script(FORKS, url, threads)
    assert done.stdout == "80\n"
    assert "Cannot" not in done.stderr and "Traceback" not in done.stderr


WAITS_UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys, gevent
from cb_core.stores import open_store

store = open_store(sys.argv[1]).parking()
sleep = "SELECT SLEEP(20)" if sys.argv[1].startswith("mysql") else "SELECT pg_sleep(20)"
store.now()
with gevent.Timeout(0.1, False):
    print(store._run(lambda tables: tables.read(sleep)))
print(store.count("mail"), store.stats())
"""


def test_under_gevent_a_wait_lets_others_run_and_may_be_given_up(server, url):
    assert script(WAITS_UNDER_GEVENT, url).stdout == "0 []\n"
    server.kill()  # The statement would sleep on.
    server.start()


def test_a_unix_socket(server, url, kind):
    query = f"unix_socket={server.folder}/socket" if kind == "mariadb" else f"host={server.folder}"
    with closing(open_store(f"{url.replace('127.0.0.1', '')}?{query}")) as store:
        assert (store.changes(Revision()).records, str(server.folder) in str(store)) == ([], True)


def test_a_url_that_asks_for_tls_is_never_used_without_it(url, make_registry):
    with pytest.raises(StoreError, match=r"SSL|TLS"):
        make_registry(f"{url}?sslmode=require").control.force_open("a")


def test_mysql_checks_a_certificate_as_far_as_the_url_asks(make_registry):
    with tempfile.TemporaryDirectory() as folder:
        cert, key = Path(folder, "cert.pem"), Path(folder, "key.pem")
        subject = ["-subj=/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
        make = ["req", "-x509", "-newkey=rsa:2048", "-nodes", f"-keyout={key}", f"-out={cert}"]
        subprocess.run(
            [servers.program("openssl"), *make, *subject], check=True, capture_output=True
        )
        for path in (cert.parent, key):  # The server may run as another user.
            path.chmod(0o755)
        with servers.mariadb(f"--ssl-cert={cert}", f"--ssl-key={key}") as server:

            def use(host, query):
                with closing(
                    open_store(f"mysql://root@{host}:{server.port}/shop?{query}")
                ) as store:
                    return store.changes(Revision()).records

            assert use("127.0.0.1", "ssl-mode=REQUIRED") == []
            assert use("127.0.0.1", f"ssl-mode=VERIFY_CA&ssl-ca={cert}") == []
            assert use("localhost", f"ssl_ca={cert}") == []
            for query in (f"ssl_ca={cert}", "ssl-mode=VERIFY_CA"):
                with pytest.raises(pymysql.OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
                    use("127.0.0.1", query)


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_a_user_who_may_not_make_tables_is_told_what_to_do(
    server, url, kind, make_registry, caplog
):
    rights = "GRANT SELECT, INSERT, UPDATE, DELETE ON"
    if kind == "mariadb":
        user = "app@'127.0.0.1'"
        create = f"CREATE USER {user} IDENTIFIED BY '{PASSWORD}'"
        execute(url, "FLUSH PRIVILEGES", create, f"{rights} by_url.* TO {user}")
    else:
        execute(url, "CREATE USER app", "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    scheme, place = url.partition(":")[0], url.partition("@")[2]
    limited = f"{scheme}://app:{quote(PASSWORD, safe='')}@{place}"
    mail = Mail(breakers := make_registry(limited))
    assert mail.send("a call needs no store") == "sent"
    with pytest.raises(StoreError, match=r"`breakerboard --store URL list` once") as caught:
        mail.control.force_open("mail")
    assert "may not change" in breakers._worker().store.parking_refusal()

    script(COMMAND, "--store", url, "list")
    if kind == "postgresql":
        execute(url, f"{rights} ALL TABLES IN SCHEMA public TO app")
    mail.park("ann")
    assert mail.control.replay() == Replayed(delivered=1)
    assert breakers._worker().store.parking_refusal() is None
    refused = script(COMMAND, "--store", limited.replace("app:", "nobody:"), "list", status=1)
    assert "hunter2" not in f"{caught.value} {refused.stderr} {caplog.text}"
