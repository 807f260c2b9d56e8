"""Circuit breakers for Django. `breakers` is safe to use at import time."""

from cb_core.calls.last_good.visitor import watch_django
from cb_django.registry import breakers

__all__ = ["breakers"]

watch_django()  # Now, since a view's `last_good` may be made in the middle of the first request.
