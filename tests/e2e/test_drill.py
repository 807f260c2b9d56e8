"""Eight real workers on real stores. The drill itself times the delay of a frozen store."""

import threading
import time
from functools import partial

import pytest

from benchmarks.drill import contenders, faults, worker
from benchmarks.stores import running
from tests.support.calls import eventually

pytestmark = pytest.mark.slow

# The machine may be loaded, and a late lease or a slow first read is not what these are about.
patient = partial(contenders.ours, max_store_wait=10)
# PgBouncer has PostgreSQL behind it, so its tests cover that URL too.
SERVERS = ["postgresql", "mariadb", "url-pgbouncer", "url-mariadb", "redis"]
every_store = pytest.mark.parametrize("store", ["sqlite", "django-sqlite", *SERVERS], indirect=True)
every_server = pytest.mark.parametrize("store", SERVERS, indirect=True)


@pytest.fixture
def store(request):
    with running(request.param) as store:
        yield store


@every_store
def test_few_calls_reach_a_dead_dependency(store):
    assert contenders.THRESHOLD <= faults.dead_dependency(patient, store) <= 12


@every_store
def test_sixty_four_threads_make_one_probe(store):
    assert faults.end_of_cool_down(patient, store) == 1


@every_store
def test_a_sick_worker_has_no_healthy_call_refused(store):
    assert faults.sick_worker(patient, store) == 0


@every_store
def test_a_frozen_store_makes_a_worker_wait_once_at_most(store):
    # The wait is long so that load cannot pass for a second one, and ends before a store's own
    # timeout does. `make drill` holds the default wait to its promises.
    wait = 1.5
    assert faults.frozen_store(partial(contenders.ours, max_store_wait=wait), store) < 1.5 * wait


def start_a_call_that_hangs():
    began = threading.Event()

    def hang():
        began.set()
        threading.Event().wait()

    def keep_calling():
        while not worker.reaches(hang):
            time.sleep(0.05)

    threading.Thread(target=keep_calling, daemon=True).start()
    began.wait()


@pytest.mark.parametrize(
    "store", ["sqlite", "postgresql", "url-postgresql", "redis"], indirect=True
)
def test_when_the_probes_holder_is_killed_another_worker_probes(store):
    contender = partial(patient, defaults={"probe_timeout": 8})
    with faults.fleet(contender, store, cool_down=3) as crew:
        others = range(1, crew.size)

        def logged(text, workers):
            return sum(text in line for number in workers for line in crew.ask(number, worker.log))

        crew.everyone(worker.burst, 5, fails=True)
        eventually(lambda: logged("opened for the fleet", range(crew.size)))
        time.sleep(1)
        crew.ask(0, start_a_call_that_hangs)
        crew.kill(0)
        assert not any(crew.ask(number, worker.call) for number in others)
        eventually(lambda: sum(crew.ask(number, worker.call) for number in others) == len(others))
        eventually(lambda: logged("closed for the fleet", others) == 1)


@every_server
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_server_that_goes_and_comes_back_costs_no_call(store, fault):
    # Long enough that load alone is not logged as a fault.
    with faults.fleet(partial(contenders.ours, max_store_wait=3), store) as crew:

        def call_until(lines):
            def check():
                assert crew.everyone(worker.burst, 20) == [20] * crew.size
                logs = crew.everyone(worker.log)
                return all(len(log) >= lines for log in logs) and logs

            return eventually(check, 90)

        getattr(store.server, fault)()
        call_until(lines=1)
        store.server.start() if fault == "kill" else store.server.thaw()
        logs = call_until(lines=2)
        assert [[line.split()[0] for line in log] for log in logs] == [["Cannot", "Can"]] * 8

        # And the fleet is one again: no worker has five failures of its own.
        crew.everyone(worker.burst, 4, fails=True)
        eventually(lambda: "opened for the fleet" in str(crew.everyone(worker.log)))
