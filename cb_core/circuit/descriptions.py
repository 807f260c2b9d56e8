"""Describe a failure for the store, a page or a log.

An exception's text may hold anything, such as a customer's address or a row of a table. So a
description has only its type, and a status or errno with the standard words for it:

    ConnectionError (ConnectionRefusedError, errno 111, Connection refused)

A registry with `error_text` adds a colon and the scrubbed text, as every release before 0.2 did.
`without_text` takes that off again wherever others than trusted operators could read it.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus

from cb_core.circuit import libraries
from cb_core.util.text import one_line, scrub

MARKED_AS_FAILURE = "marked as a failure"  # By `permit.failure()`.

# What may stand before the colon. Before 0.2, the note given to `permit.failure` stood alone.
_SUMMARY = re.compile(
    rf"(HTTP \d+|is_failure refused the result|{MARKED_AS_FAILURE}|[A-Z_]\w*|[a-z]*error|timeout)"
    r"( \([\w ,./'-]+\))*"
)
# These are OSErrors whose `errno` is a code of their own library's.
_OWN_NUMBERS = {"ssl.SSLError", "socket.gaierror", "socket.herror"}


def describe(error: BaseException, *, with_text: bool = False) -> str:
    details = ", ".join(_details(error))
    summary = one_line(type(error).__name__) + (f" ({details})" if details else "")
    text = ""
    with suppress(Exception):  # A broken __str__ must not replace the caller's exception.
        text = str(error)
    shown = scrub(text) if with_text else ""
    return summary + (f": {shown}" if shown else "")


def describe_note(note: str, *, with_text: bool) -> str:
    """Describe a failure that the code marked as one, with or without saying why."""
    shown = scrub(note) if with_text else ""
    return MARKED_AS_FAILURE + (f": {shown}" if shown else "")


def without_text(description: str) -> str:
    summary = description.partition(": ")[0]
    if summary and not _SUMMARY.fullmatch(summary):
        summary = MARKED_AS_FAILURE
    return summary


def _details(error: BaseException) -> Iterator[str]:
    root = libraries.wrapped_errors(error)[-1]
    if type(root) is not type(error):
        yield one_line(type(root).__name__)
    if status := libraries.error_status(error):
        yield f"HTTP {status:d}"
        with suppress(ValueError):
            yield HTTPStatus(status).phrase
    number = libraries.peek(root, "errno") if isinstance(root, OSError) else None
    has_own_numbers = not _OWN_NUMBERS.isdisjoint(libraries.lineage(root))
    if isinstance(number, int) and number in errno.errorcode and not has_own_numbers:
        yield f"errno {number}, {os.strerror(number)}"
