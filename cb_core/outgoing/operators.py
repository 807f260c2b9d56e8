"""Whether the running code serves an operator, who needs the database to release its breaker."""

import sys
from collections.abc import Callable
from pathlib import Path

_FRAMEWORKS_PROGRAMS = ("manage", "django-admin", "flask", "__main__")
# Each framework adds a test of the request that it is serving.
request_tests: list[Callable[[], bool]] = []


def is_for_an_operator() -> bool:
    """A command must load the program before it can switch anything, and loading may query."""
    program = Path(sys.argv[0]).stem if sys.argv else ""
    is_a_subcommand = program in _FRAMEWORKS_PROGRAMS and "breakers" in sys.argv[1:4]
    is_a_command = is_a_subcommand or program == "breakerboard"
    return is_a_command or any(test() for test in request_tests)
