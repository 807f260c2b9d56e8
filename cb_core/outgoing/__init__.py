"""Outgoing HTTP: a core, and for each client a module of its name that translates it."""

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
