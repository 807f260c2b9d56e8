from contextlib import ExitStack

import pytest

from tests.fleet.world import simulate


@pytest.fixture
def make_world():
    with ExitStack() as stack:
        yield lambda **policy: stack.enter_context(simulate(**{"jitter": 0, **policy}))


@pytest.fixture
def world(make_world):
    return make_world()


@pytest.fixture
def workers(world):
    """Eight workers on two hosts, each of which has made a good call."""
    return world.start_many(8, hosts=2)


@pytest.fixture
def tripped(world, workers):
    """The same, just after an outage has opened the fleet's circuit."""
    world.trip(workers)
    return workers
