"""Each signal is sent with the event's class as its sender, and the typed event as `event`."""

from django.dispatch import Signal

__all__ = [
    "call_failed",
    "call_rejected",
    "call_retried",
    "fallback_used",
    "settings_changed",
    "state_changed",
]

state_changed = Signal()
call_failed = Signal()
call_rejected = Signal()
call_retried = Signal()
fallback_used = Signal()
settings_changed = Signal()
