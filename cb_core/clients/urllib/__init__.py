"""Translates `urllib.request`."""

import urllib.request  # noqa: F401
