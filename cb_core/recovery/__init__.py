"""Parked calls and supervised components."""
