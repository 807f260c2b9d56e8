import pytest

import cb_django
import tests.django.urls  # noqa: F401  (It declares "payments".)


@pytest.fixture(autouse=True)
def breakers(settings):
    """Give the project's breakers, on a new store."""
    settings.CIRCUIT_BREAKERS = {}
    return cb_django.breakers
