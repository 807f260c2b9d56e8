"""Circuit breakers for Django. `breakers` is safe to use at import time."""

from cb_django.registry import breakers

__all__ = ["breakers"]
