"""No worker reads a value that is older than the last write that returned normally."""

import asyncio
import random
import sys
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from django.contrib.sessions.backends import cached_db
from django.contrib.sessions.models import Session
from django.core.cache import caches
from django.core.cache.backends.locmem import LocMemCache
from django.db import transaction

from cb_core.stores import MemoryStore
from cb_django.backends.cache_generations import Generations
from tests.support.calls import eventually
from tests.support.stores import FaultyStore

pytestmark = pytest.mark.django_db(transaction=True)
FRAGMENT, PAGE = "template.cache.price.1", "views.decorators.cache.cache_page.1"


class Server(LocMemCache):
    """A cache that keeps its data while some workers cannot reach it."""

    is_unreachable = False

    def make_and_validate_key(self, key, version=None):
        if self.is_unreachable:
            raise ConnectionRefusedError
        return super().make_and_validate_key(key, version)


class SharedStore(MemoryStore):
    shared = True


class Worker:
    """A process, with its own breakers and its own connection to the cache."""

    def __init__(self, registry):
        self.registry, self.control = registry, registry.control
        with self.running():
            self.cache = caches.create_connection("default")

    def cut_off(self, is_cut_off=True):
        self.cache._clients.watched.is_unreachable = is_cut_off

    @contextmanager
    def running(self):
        with (
            patch("cb_django.cache.breakers", self.registry),
            patch("cb_django.backends.cache_generations.breakers", self.registry),
        ):
            yield

    def do(self, method, *args):
        with self.running():
            return getattr(self.cache, method)(*args)

    @contextmanager
    def session(self, key=None, engine=cached_db.SessionStore):
        session = engine(key)
        session._cache = self.cache
        with self.running():
            yield session

    def sign_in(self, **options):
        with self.session(**options) as session:
            session["n"] = 0
            session.save()
            return session.session_key

    def load(self, key, **options):
        with self.session(key, **options) as session:
            return session.get("n")


@pytest.fixture
def start(settings, make_registry, clock, monkeypatch):
    """Start workers that share a cache, a database and by default a store."""
    monkeypatch.setattr("cb_core.guards.chance", random.Random(0))
    own = {"BACKEND": "cb_django.cache.ProtectedCache", "WRAPS": f"{__name__}.Server"}
    settings.CACHES = {"default": {**own, "LOCATION": __name__, "TIMEOUT": None}}
    shared = SharedStore(clock)
    yield lambda store=shared: Worker(make_registry(store))
    LocMemCache(__name__, {}).clear()


class History:
    """Takes random steps, and knows the last value that each key and session was given."""

    def __init__(self, seed, start, clock):
        self.random, self.start, self.clock = random.Random(seed), start, clock
        self.workers = [start(), start()]
        self.values = dict.fromkeys(["may_export", FRAGMENT, PAGE])
        self.sessions = {self.workers[0].sign_in(): 0}
        self.hits = 0

    def run(self, steps):
        weights = {self.write: 4, self.use_session: 4, self.wait: 3, self.harm: 1, self.mend: 2}
        for number in range(1, steps):
            (step,) = self.random.choices([*weights], [*weights.values()])
            step(self.random.choice(self.workers), number)
            for worker in self.workers:
                if self.random.random() < 0.5:
                    self.check(worker)

    def write(self, worker, number):
        key = self.random.choice([*self.values])
        method, value, *arguments = self.random.choice(
            [
                ("set", number, key, number),
                ("set_many", number, {key: number}),
                ("delete", None, key),
                ("delete_many", None, [key]),
            ]
        )
        with suppress(ConnectionError) if key == "may_export" else nullcontext():
            worker.do(method, *arguments)
            self.values[key] = value

    def use_session(self, worker, number):
        signed_in = [key for key, value in self.sessions.items() if value is not None]
        if not signed_in:
            self.sessions[worker.sign_in()] = 0
            return
        (key,) = signed_in
        action = self.random.choice(["save", "save", "flush", "cycle_key"])
        in_transaction = transaction.atomic() if self.random.random() < 0.3 else nullcontext()
        with worker.session(key) as session, in_transaction:
            assert session["n"] == self.sessions[key], "an old value"
            session["n"] = number
            getattr(session, action)()
        self.sessions[key] = None
        if session.session_key:
            self.sessions[session.session_key] = number

    def wait(self, worker, number):
        self.clock.advance(self.random.choice([0.1, 0.9, 1.5, 2.5, 4, 6, 70]))

    def harm(self, worker, number):
        self.random.choice(
            [
                worker.cut_off,
                lambda: [each.cut_off() for each in self.workers],
                lambda: worker.control.force_open("cache"),
                lambda: worker.control.shed("50%", breakers="cache"),
                lambda: self.workers.__setitem__(self.workers.index(worker), self.start()),
            ]
        )()

    def mend(self, worker, number):
        for each in self.workers:
            each.cut_off(False)
        worker.control.release("cache")
        for rule in worker.control.rules():
            worker.control.unshed(rule.id)

    def check(self, worker):
        key = self.random.choice([*self.values])
        if key == "may_export":
            with suppress(ConnectionError):
                assert worker.do("get", key) == self.values[key], "an old value"
        else:
            found = worker.do("get", key)
            assert found in (None, self.values[key]), "an old value"
            self.hits += found is not None
        for key in [*self.sessions][-2:]:
            assert worker.load(key) == self.sessions[key], "an old value"


@pytest.mark.parametrize("seed", range(3))
def test_no_read_is_older_than_the_last_write(start, clock, seed):
    history = History(seed, start, clock)
    history.run(400)
    assert history.hits > 5


@pytest.mark.parametrize("safeguard", ["note_dropped_write", "_wait"])
def test_those_steps_find_an_old_value_without_a_safeguard(start, clock, monkeypatch, safeguard):
    monkeypatch.setattr(Generations, safeguard, lambda *_: True)
    with pytest.raises(AssertionError, match="an old value"):
        History(0, start, clock).run(1600)


def test_a_sign_out_holds_without_the_store_and_the_worker_that_made_it(start):
    first, second = start("memory://"), start("memory://")
    key = second.sign_in()
    first.cut_off()
    with first.session(key) as session:
        session.flush()
    assert second.load(key) is start("memory://").load(key) is None


def test_only_the_first_write_of_an_outage_waits(start, clock):
    worker = start()
    worker.cut_off()
    for _ in range(20):
        worker.sign_in()
        clock.advance(1)
    assert clock.monotonic() == 21


def test_a_write_in_a_pause_waits_for_a_worker_that_has_not_heard_of_it(start):
    dropper, writer, reader = start(), start(), start()
    key = reader.sign_in()
    dropper.cut_off()
    with patch.object(Generations, "_wait"):  # As if it were still waiting.
        dropper.sign_in()
    with writer.session(key) as session:
        session.delete()
    assert reader.load(key) is None


def test_a_rollback_leaves_no_worker_in_a_generation_of_its_own(start):
    first, second = start(), start()
    key = second.sign_in()
    first.cut_off()
    with transaction.atomic():
        first.sign_in()
        transaction.set_rollback(True)
    first.cut_off(False)
    with first.session(key) as session:
        session.delete()
    assert second.load(key) is None


def test_the_generation_outlives_clearsessions_and_a_new_secret_key(start, settings, clock):
    worker = start()
    key = worker.sign_in()
    worker.cut_off()
    with worker.session(key) as session:
        session.flush()
    cached_db.SessionStore.clear_expired()
    assert start().load(Session.objects.get().session_key) is start().load(key) is None
    settings.SECRET_KEY = "another for tests only"
    assert start().load(key) is None


def test_a_subclass_with_its_own_prefix_and_async_code_are_covered(start, settings, monkeypatch):
    class Own(cached_db.SessionStore):
        cache_key_prefix = "shop.sessions"

    monkeypatch.setitem(sys.modules, "shop_sessions", SimpleNamespace(SessionStore=Own))
    settings.SESSION_ENGINE = "shop_sessions"
    worker = start()
    key = worker.sign_in(engine=Own)
    worker.cut_off()
    with worker.session(key, Own) as session:
        asyncio.run(session.acycle_key())
    with start().session(key, Own) as session:
        assert (asyncio.run(session.aexists(key)), asyncio.run(session.aload())) == (False, {})


def test_with_the_store_down_too_a_delete_raises_and_others_are_told_later(start, clock):
    store = FaultyStore(clock)
    worker = start(store)
    worker.do("set", FRAGMENT, 1)
    worker.cut_off()
    store.write_error = OSError()
    worker.do("set", PAGE, 1)
    pytest.raises(ConnectionRefusedError, worker.do, "delete", FRAGMENT)
    worker.cut_off(False)
    assert worker.do("get", FRAGMENT) is None
    store.write_error = None
    clock.advance(10)

    def is_gone_for_a_new_worker():
        worker.do("get", FRAGMENT)
        return start(store).do("get", FRAGMENT) is None

    eventually(is_gone_for_a_new_worker)
