"""Translates `requests`."""

import requests  # noqa: F401
