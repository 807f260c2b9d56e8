"""What is sent to programs: JSON, and the file that a view returns."""

import json
from dataclasses import asdict
from datetime import datetime
from typing import Any, NamedTuple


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


def json_file(value: object, status: int = 200) -> File:
    return File(as_json(value), "application/json", status)


def failed(error: Exception, status: int) -> File:
    return json_file({"error": str(error)}, status)
