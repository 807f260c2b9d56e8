"""Read what a response's headers say of a quota. Servers spell that in several ways."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from cb_core.util import values

# As in `RateLimit: "default";r=0;t=30` and the earlier `RateLimit: limit=9, remaining=0, reset=30`.
_REMAINING = re.compile(r"\b(?:r|remaining)=(\d+)")
_RESET = re.compile(r"\b(?:t|reset)=([\d.]+)")
# As in `RateLimit-Policy: "default";q=100;w=60` and the earlier `100;w=60`.
_POLICY = re.compile(r"(?:^|,|\bq=)\s*(\d+)\s*;[^,]*?\bw=(\d+)")
# Each stands around "remaining" and "reset". The last is OpenAI's.
_FAMILIES = ("ratelimit-{}", "x-ratelimit-{}", "x-rate-limit-{}", "x-ratelimit-{}-requests")
_AN_EPOCH = 1e9  # A larger reset is a time, and not a number of seconds.


class Stated(NamedTuple):
    wait: float | None  # Seconds until more calls are taken, if none remain.
    per_second: float  # 0 if it is not said.


def read(headers: Mapping[str, str]) -> Stated:
    """The names are in lower case."""
    pairs = [
        (headers.get(each.format("remaining")), headers.get(each.format("reset")))
        for each in _FAMILIES
    ]
    for item in re.split(r',\s*(?=")', headers.get("ratelimit", "")):
        if (remaining := _REMAINING.search(item)) and (reset := _RESET.search(item)):
            pairs.append((remaining[1], reset[1]))
    waits = [_seconds(reset) for remaining, reset in pairs if remaining == "0" and reset]
    policies = _POLICY.findall(
        headers.get("ratelimit-policy") or headers.get("ratelimit-limit", "")
    )
    # Of several, the shortest window sets the pace. A longer one says when it has run out.
    windows = sorted((int(window), int(calls)) for calls, window in policies if int(window))
    per_second = windows[0][1] / windows[0][0] if windows else 0.0
    return Stated(max((each for each in waits if each is not None), default=None), per_second)


def _seconds(reset: str) -> float | None:
    with suppress(ValueError):
        if (number := values.number(reset)) < _AN_EPOCH:
            return max(0.0, number)
        return max(0.0, (number / 1000 if number > 1000 * _AN_EPOCH else number) - time.time())
    with suppress(ValueError):
        return values.duration(reset.lower(), zero=True)
    return None
