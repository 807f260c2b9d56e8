"""Translates `urllib3`."""

import urllib3  # noqa: F401
