"""Each signal is sent with the event's class as its sender, and the typed event as `event`."""

from typing import Any

from django.dispatch import Signal

from cb_core.events import SIGNAL_NAMES, note_a_listener

__all__ = list(SIGNAL_NAMES.values())


class _OnDemand(Signal):
    """Its events are frequent, so they are made only once something has connected."""

    def connect(self, *args: Any, **kwargs: Any) -> None:
        note_a_listener()
        super().connect(*args, **kwargs)


state_changed = Signal()
call_failed: Signal = _OnDemand()
call_rejected: Signal = _OnDemand()
call_retried = Signal()
fallback_used = Signal()
settings_changed = Signal()
incident_started = Signal()
incident_ended = Signal()
