"""What contains a hanging dependency. `cb_core.call` puts the guards in their order."""
