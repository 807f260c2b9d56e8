"""Under gevent a thread is a greenlet, which a forked child inherits along with its socket."""

import json
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from django.db import connections

from cb_core.stores import open_store
from cb_core.stores.base import Revision
from tests.stores.conftest import empty_url
from tests.support.projects import script
from tests.support.proxy import proxy

PROGRAM = """
from gevent import monkey; monkey.patch_all()
import json, logging, os, sys, time, gevent
from cb_core import Registry
from cb_core.fleet import sync

sync.CONTROL_SECONDS = sync.HUNG_SECONDS = 60  # Each fork holds up the parent.
logging.basicConfig(level="WARNING")
store = sys.argv[1]
if store.startswith("{"):
    import django, django.conf, pymysql
    pymysql.install_as_MySQLdb()
    databases = {"default": json.loads(store)}
    django.conf.settings.configure(DATABASES=databases, INSTALLED_APPS=["cb_django"])
    django.setup()
    from cb_django.store import OrmStore
    store = OrmStore("default")
breakers = Registry(store, max_store_wait=30)
breakers.get("a").call(int)

switching = gevent.spawn(breakers.control.force_open, "a")
sleep = monkey.get_original("time", "sleep")
turn = 0
while not switching.ready():
    # A command is now on its way. In every other turn, the loop finds this greenlet's timer and
    # the reply ready at once.
    if (turn := turn + 1) % 2:
        gevent.spawn(sleep, 0.04)
    gevent.sleep(0.005)
    if not (child := os.fork()):
        switching.kill()
        gevent.sleep(0.05)
        os._exit(0)
    sleep(0.06)  # The child has the first chance at the reply.
    os.waitpid(child, 0)
switching.get()
print(breakers.get("a").status().mode)
"""


def switch_while_forking(store):
    done = script(PROGRAM, store)
    assert (done.stdout.strip(), done.stderr) == ("forced_open", "")


def test_a_child_leaves_its_parents_redis_replies_alone(redis_server, redis_url):
    with proxy(redis_server.port) as distant:
        distant.delay = 0.02
        switch_while_forking(redis_url.replace(f":{redis_server.port}", f":{distant.port}"))


@pytest.mark.parametrize("alias", ["postgresql", "mariadb"], indirect=True)
@pytest.mark.slow
def test_a_child_leaves_its_parents_transaction_alone(alias):
    settings = connections.settings[alias]
    with proxy(int(settings["PORT"])) as distant:
        distant.delay = 0.02
        switch_while_forking(json.dumps({**settings, "PORT": distant.port}))


@pytest.mark.parametrize("kind", ["postgresql", "psycopg2", "mariadb"])
@pytest.mark.slow
def test_a_child_leaves_its_parents_transaction_by_url_alone(request, kind):
    url = empty_url(request, kind)
    with closing(open_store(url)) as store:
        store.changes(Revision())  # Or each step that makes the tables would cost a fork.
    port = urlsplit(url).port
    with proxy(port) as distant:
        distant.delay = 0.02
        switch_while_forking(url.replace(f":{port}", f":{distant.port}"))
