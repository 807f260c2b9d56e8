"""Circuit breakers for Flask."""

from cb_flask import threads
from cb_flask.extension import CircuitBreakers

__all__ = ["CircuitBreakers"]

threads.install()
