"""Delivers parked calls through their breakers."""
