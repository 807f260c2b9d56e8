"""Translates `httpx` and `httpx2`. They have separate classes, and either may be missing."""
