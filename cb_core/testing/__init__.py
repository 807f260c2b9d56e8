"""Helpers for your own tests."""

from cb_core.testing.fake_clock import FakeClock
from cb_core.testing.isolation import isolated
from cb_core.testing.overrides import inject, override

__all__ = ["FakeClock", "inject", "isolated", "override"]
