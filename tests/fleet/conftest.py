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
