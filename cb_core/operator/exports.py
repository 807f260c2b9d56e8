"""Statuses, rules and reports as JSON and CSV, and the file that a view returns."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, astuple, fields
from datetime import datetime
from typing import Any, NamedTuple

from cb_core.features.history.availability import Availability


class File(NamedTuple):
    content: str | bytes
    kind: str
    status: int = 200
    headers: dict[str, str] = {"Cache-Control": "no-store"}


def as_json(value: object, indent: int | None = 2) -> str:
    def plain(item: Any) -> object:
        if isinstance(item, datetime):
            return item.isoformat()
        return sorted(item) if isinstance(item, frozenset) else asdict(item)

    return json.dumps(value, default=plain, indent=indent)


def as_csv(rows: Sequence[Availability]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(Availability))
    writer.writerows(map(_csv_value, astuple(row)) for row in rows)
    return text.getvalue()


def _csv_value(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, float):
        return round(value, 9)
    # A spreadsheet would run it as a formula, also after a ";" where that is the separator.
    if isinstance(value, str):
        return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", value)
    return value
