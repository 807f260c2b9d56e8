"""Reads what code and settings say about a breaker."""
