"""Turn records into the JSON that a store holds, and back.

A record is a `NamedTuple` or a dataclass, and its annotations say how each field is checked. A
field that has its default is left out. Unknown keys are passed over, since a later release may have
written them. Damaged data raises `ValueError`.

In memory a `Moment` is on the process's monotonic clock, and in the store on the store's clock.
`offset` is the second minus the first.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from datetime import UTC, datetime
from functools import cache, partial
from itertools import repeat
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from cb_core.circuit import policy
from cb_core.circuit.counts import EDGES, Counts
from cb_core.util.text import one_line

T = TypeVar("T")
Fields = Mapping[str, Any]  # A JSON object.

TIMESTAMP = "edition"  # The key of most records' timestamp.
REHEARSAL = "inject"  # The key of the rehearsal in a breaker's settings.

# For each class of record, the fields that are stored under another name.
_STORED_NAMES: dict[str, dict[str, str]] = {
    "FleetCircuit": {
        "timestamp": TIMESTAMP,
        "last_closing": "era",
        "transition_id": "phase",
        "coordinator": "judge",
        "turn_at": "judged_at",
        "poll_id": "ask",
        "polled_at": "asked_at",
        "excluded": "yielder",
        "excluded_until": "yield_until",
    },
    "Notes": {"own_failures": "strikes", "others_succeeded": "is_outrun"},
    "Order": {"timestamp": TIMESTAMP},
    "ServicePolicy": {"fields": "policy"},
    "Settings": {"timestamp": TIMESTAMP},
    "StoredRule": {"timestamp": TIMESTAMP},
    "WorkerReport": {
        "last_closing": "era",
        "declared": "policy",
        "is_new": "new",
        "is_keyed": "keyed",
    },
}


class Form(NamedTuple):
    """How a field is stored, if not as its own type. Both functions take a value and the offset."""

    stored: Any  # The type that its JSON must have.
    read: Callable[[Any, float], Any] | None = None
    write: Callable[[Any, float], Any] | None = None


def _read_policy(given: Fields, _: float) -> Fields:
    return policy.read_fields({key: given[key] for key in given if key in policy.FIELDS})


def _read_counts(given: Fields, _: float) -> Counts:
    return Counts._make(map(given.get, Counts._fields, repeat(0)))


def _write_counts(counts: Counts, _: float) -> Fields:
    return {key: round(n, 6) for key, n in zip(Counts._fields, counts, strict=True) if n}


# A `float` or `int` field is in range too. These are for the inside of lists and dicts.
Number = Annotated[float, Meta(gt=-1, lt=2**37)]  # As a time, it is within what datetime can hold.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Count | Annotated[float, Meta(gt=-1, lt=2**63)]
Signed = Annotated[float, Meta(gt=-(2**53), lt=2**53)]

NOT_STORED = Form(None)  # As in `Annotated[str, NOT_STORED]`. The caller of `read` gives it.
Moment = Annotated[float, Form(Number, lambda at, offset: at - offset, lambda at, by: at + by)]
Latency = Annotated[Mapping[int, int], Form(dict[Annotated[int, Meta(ge=0, le=len(EDGES))], Count])]
POLICY = Form(dict[str, Any], _read_policy, lambda given, _: policy.fields_as_json(given))
_BY_TYPE = {
    str: Form(str, lambda text, _: one_line(text)),
    float: Form(Number),
    int: Form(Count),
    Counts: Form(dict[str, Amount], _read_counts, _write_counts),
    frozenset[str]: Form(frozenset[str], write=lambda texts, _: sorted(texts)),
}


def rows(width: int) -> Any:
    """Return the type of a table of numbers. A later release may have added columns."""
    return list[Annotated[list[Number], Meta(min_length=width)]]


def nested(kind: type) -> Form:
    """Return the form of a field that holds another record."""
    return Form(dict[str, Any], partial(read, kind), write)


def read(kind: type[T], given: Fields, offset: float = 0.0, /, **not_stored: Any) -> T:
    forms, _, checker = _layout(cast(type, kind))
    found = msgspec.structs.astuple(convert(given, checker))
    for (name, form), value in zip(forms.items(), found, strict=True):
        if value is not None:
            not_stored[name] = form.read(value, offset) if form.read else value
    return kind(**not_stored)


def write(record: object, offset: float = 0.0) -> dict[str, Any]:
    kind: type = type(record)
    (forms, defaults, _), names, fields = _layout(kind), _STORED_NAMES.get(kind.__name__, {}), {}
    for name, form in forms.items():
        if (value := getattr(record, name)) != defaults[name]:
            fields[names.get(name, name)] = form.write(value, offset) if form.write else value
    return fields


@cache
def _layout(kind: type) -> tuple[dict[str, Form], dict[str, Any], type]:
    """Return the form and the default of each stored field, and a type that checks them all."""
    hints = get_type_hints(kind, include_extras=True)
    forms = {name: _form_of(hint) for name, hint in hints.items()}
    forms = {name: form for name, form in forms.items() if form is not NOT_STORED}
    defaults = dict.fromkeys(forms, MISSING) | getattr(kind, "_field_defaults", {})
    for each in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        has_factory = each.default_factory is not MISSING
        defaults[each.name] = each.default_factory() if has_factory else each.default  # type: ignore[operator]
    fields: list[Any] = [
        (name, form.stored) if defaults[name] is MISSING else (name, form.stored | None, None)
        for name, form in forms.items()
    ]
    names = _STORED_NAMES.get(kind.__name__)
    return forms, defaults, msgspec.defstruct(kind.__name__, fields, kw_only=True, rename=names)


def _form_of(hint: Any) -> Form:
    given = get_args(hint)[-1] if get_origin(hint) is Annotated else None
    return given if isinstance(given, Form) else _BY_TYPE.get(hint, Form(hint))


def convert(given: object, kind: Any) -> Any:
    """Check one JSON value against a type such as `list[Number]`."""
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def load(data: object) -> dict[str, Any]:
    try:
        found = json.loads(data) if isinstance(data, str) else None
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise ValueError("it is not a JSON object")
    return found


# The standard library's JSON is all ASCII, which a table in any character set can hold.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dump(data: Mapping[str, Any]) -> str:
    """Write an object, without the times that never were."""
    kept = {k: v for k, v in data.items() if not isinstance(v, float) or math.isfinite(v)}
    return _encode(kept)


def utc(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)
