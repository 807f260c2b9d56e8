"""Outgoing HTTP. The files here are the core, and each folder translates one client for it.

A folder's `__init__` imports its library first. `instrument` hooks a library as it is imported,
which needs the folder's modules, so none of them may be half loaded just then.
"""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

# Put a function of ours around a method of a client's class, for the life of the process.
# This is how a response or a connection is observed while it stays the client's own object, with
# its own type. Nothing takes such a function off again, since a response may be read at any later
# time. So it must pass on, unchanged, every call that is not about a protected request.

Function = Callable[..., Any]


def patch(owner: type, names: str, decorator: Callable[[Function], Function]) -> None:
    """`names` are separated by spaces."""
    for name in names.split():
        method = getattr(owner, name)
        setattr(owner, name, update_wrapper(decorator(method), method))
