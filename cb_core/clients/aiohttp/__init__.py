"""Translates `aiohttp`."""

import aiohttp  # noqa: F401
