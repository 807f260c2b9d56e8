"""Log a warning only once, and log a bug in a user's callback without leaking secrets."""

import logging

log = logging.getLogger("breakerboard")


class Warnings:
    """Logs each kind of trouble once."""

    def __init__(self) -> None:
        self._given: dict[object, object] = {}

    def once(self, kind: object, message: str) -> None:
        mark = object()
        if self._given.setdefault(kind, mark) is mark:  # It is atomic, so one thread wins.
            log.warning("%s", message)


def log_bug(culprit: str, error: BaseException) -> None:
    """Log an error in a user's callback.

    It gives only the type and the place. The text may quote a call's arguments, and a traceback
    would print the dependency's own exception, secrets and all, as the context of this one.
    """
    place = ""
    trace = error.__traceback__
    while trace:
        place = f" at {trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}"
        trace = trace.tb_next
    log.error("%s raised %s%s", culprit, type(error).__name__, place)
