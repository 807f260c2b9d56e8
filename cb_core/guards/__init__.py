"""The guards around a call. `base` has their interface, and `cb_core.calls.call` their order."""
