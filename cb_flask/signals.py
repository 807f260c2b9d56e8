"""Each signal is sent with the app as its sender, and the typed event as `event`."""

from blinker import Namespace

from cb_core.events import SIGNAL_NAMES, note_a_listener

__all__ = list(SIGNAL_NAMES.values())

_signals = Namespace()

state_changed = _signals.signal("state_changed")
call_failed = _signals.signal("call_failed")
call_rejected = _signals.signal("call_rejected")
call_retried = _signals.signal("call_retried")
fallback_used = _signals.signal("fallback_used")
settings_changed = _signals.signal("settings_changed")
incident_started = _signals.signal("incident_started")
incident_ended = _signals.signal("incident_ended")

call_failed.receiver_connected.connect(note_a_listener)
call_rejected.receiver_connected.connect(note_a_listener)
