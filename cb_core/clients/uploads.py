"""Tell an error of an upload's source, such as a file or another download, from its host's.

Both may be of any type, so the traceback decides. The source itself is never wrapped.
"""

from collections.abc import Iterator
from http.client import HTTPConnection
from traceback import walk_tb
from typing import NamedTuple

from cb_core.circuit.libraries import wrapped_errors

# The methods of a connection that read the source, in urllib3 and in `http.client`. To reach the
# socket, they call another of its methods.
_READERS = ("request", "_send_output", "_read_readable")


class Step(NamedTuple):
    """A method that an error passed through."""

    name: str
    owner: object  # Its `self`.


def routes(error: BaseException) -> Iterator[list[Step]]:
    """Give the steps of the error and of each that it wraps, outermost first."""
    for each in wrapped_errors(error):
        # Our caller is no method, and must be left out: its locals would tie the error in a cycle.
        frames = [frame for frame, _ in walk_tb(each.__traceback__)]
        methods = [frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",)]
        yield [Step(frame.f_code.co_name, frame.f_locals.get("self")) for frame in methods]


def passed_through(route: list[Step], owner: object) -> bool:
    return any(step.owner is owner for step in route)


def broke_in_source(error: BaseException) -> bool:
    """Judge the error of a client that sends through `http.client`."""
    for route in routes(error):
        steps = [step for step in route if isinstance(step.owner, HTTPConnection)]
        names = [step.name for step in steps if step.owner is steps[0].owner]
        if names and names[-1] in _READERS:
            return True
    return False
