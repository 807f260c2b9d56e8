"""Read and write a `rate_limit`, such as 100/s. A policy holds it as text, in one spelling."""

import re
from functools import lru_cache
from typing import NamedTuple

from cb_core.util import values

AUTO = "auto"
_EXPECTED = "expected calls and a period, such as 100/s, 6000/min or 100/10s, or auto"
_RATE = re.compile(r"(\S+?)\s*(?:calls?|requests?|reqs?)?\s*(?:/|\bper\b|\bevery\b|\ban?\b)\s*(.+)")
_LONGEST = 31 * 86400.0


class Rate(NamedTuple):
    calls: int
    period: float  # Seconds.

    def __str__(self) -> str:
        return f"{self.calls}/{re.sub(r'^1(?=[a-z])', '', values.show_duration(self.period))}"


def read_rate_limit(value: object) -> str:
    if value == AUTO:
        return AUTO
    if not isinstance(value, str):
        raise ValueError(_EXPECTED)
    return str(rate_of(value))


@lru_cache(256)
def rate_of(text: str) -> Rate:
    if not (found := _RATE.fullmatch(text)):
        raise ValueError(_EXPECTED)
    calls = values.number(found[1], "a number of calls before the period")
    if calls == 0:
        raise ValueError("it must allow some calls; to refuse them all, force the breaker open")
    if not calls.is_integer():
        raise ValueError("expected a whole number of calls, such as 30/m for one every two seconds")
    if "month" in found[2]:
        raise ValueError("months differ in length, so give the days, such as 30d")
    period = values.duration(found[2] if found[2][0] in "0123456789." else f"1{found[2]}")
    if not 1 <= period <= _LONGEST:
        raise ValueError("the period must be from 1s to 31d")
    return Rate(values.count(calls), period)
