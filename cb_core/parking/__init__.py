"""Stores the calls that could not be made, to be replayed later."""
