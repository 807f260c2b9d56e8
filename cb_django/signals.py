"""Each signal is sent with the event's class as its sender, and the typed event as `event`."""

from typing import Any

from django.dispatch import Signal

from cb_core.events.listeners import hear_rejections

__all__ = [
    "call_failed",
    "call_rejected",
    "call_retried",
    "fallback_used",
    "settings_changed",
    "state_changed",
]


class _Rejections(Signal):
    def connect(self, *args: Any, **kwargs: Any) -> None:
        hear_rejections()
        super().connect(*args, **kwargs)


state_changed = Signal()
call_failed = Signal()
call_rejected: Signal = _Rejections()
call_retried = Signal()
fallback_used = Signal()
settings_changed = Signal()
