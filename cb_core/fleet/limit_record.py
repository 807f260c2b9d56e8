"""Adaptive control in the store: the fleet's limit, and each worker's calls since it was set.

They are JSON objects inside the fleet's circuit and a worker's report. Damage reads as nothing
known, since that only means learning again.
"""

from collections.abc import Mapping
from contextlib import suppress
from math import inf, isfinite
from typing import Any, NamedTuple

from cb_core.circuit.adaptive import Cause, Limit
from cb_core.circuit.load import FIELDS, Load, Usual
from cb_core.stores import json_fields

Fields = Mapping[str, Any]
_WIDEST_SPREAD = 20.0  # More than that of durations from a millisecond to a year.


class LimitRecord(NamedTuple):
    id: str = ""  # New at each decision. Evidence is about one.
    limit: Limit = Limit()
    workers: int = 0  # That were calling.
    is_watching: bool = False  # A worker suspects trouble, so all report in every round.
    keeper: str = ""  # The worker that decides next, unless it has gone.
    decided_at: float = -inf
    looked_at: float = -inf

    def write(self, offset: float) -> Fields:
        limit = {**self.limit._asdict(), "usual": self.limit.usual._asdict()}
        limit["is_hasty"] = int(self.limit.is_hasty)  # Its other fields are numbers too.
        times = {key: getattr(self, key) + offset for key in ("decided_at", "looked_at")}
        return {**self._asdict(), "limit": limit, **times}

    @classmethod
    def read(cls, fields: Fields, offset: float) -> "LimitRecord":
        with suppress(ValueError):
            limit = json_fields.get(fields, "limit", dict, {})
            usual = json_fields.get(limit, "usual", dict, {})
            numbers: dict[str, Any] = {
                k: max(json_fields.number(limit, k, 0), 0) for k in Limit._fields[2:]
            }
            known = Usual._make(max(json_fields.number(usual, key, 0), 0) for key in Usual._fields)
            if known.spread > _WIDEST_SPREAD or known.errors > 1:
                raise ValueError("no calls can have given it")
            cause = Cause(json_fields.text(limit, "cause") if known.is_known and known.mean else "")
            return cls(
                json_fields.text(fields, "id"),
                Limit(known, cause, **numbers),
                int(json_fields.number(fields, "workers", 0)),
                json_fields.get(fields, "is_watching", bool, False),
                json_fields.text(fields, "keeper"),
                json_fields.number(fields, "decided_at", -inf) - offset,
                json_fields.number(fields, "looked_at", -inf) - offset,
            )
        return cls()


class LoadReport(NamedTuple):
    id: str  # Of the decision that it follows.
    since: float
    load: Load
    suspects_trouble: bool
    own_limit: Limit | None = None  # It is not stored,
    is_inherited: bool = False  # nor whether it is the fleet's, which this worker has not judged.

    def write(self, offset: float) -> Fields:
        counts = {key: round(value, 4) for key in FIELDS if (value := getattr(self.load, key))}
        return {"id": self.id, "since": self.since + offset, **counts}

    @classmethod
    def read(cls, fields: Fields, offset: float) -> "LoadReport | None":
        numbers = [fields.get(key, 0) for key in ("since", *FIELDS)]
        if not all(
            type(each) in (int, float) and abs(each) < 2**53 and isfinite(each) for each in numbers
        ):
            return None
        return cls(str(fields.get("id")), numbers[0] - offset, Load(*numbers[1:]), False)
