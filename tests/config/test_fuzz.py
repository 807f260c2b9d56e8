"""Our parsers never crash and never misread. For a long run, set FUZZ_EXAMPLES=20000."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from functools import partial

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cb_core import ConfigError, Registry, State
from cb_core.circuit import policy
from cb_core.circuit.counts import Window
from cb_core.circuit.machine import Circuit
from cb_core.features.components.lifecycle import Order, WorkerPage
from cb_core.features.history import folding, layout
from cb_core.features.parking.records import Notes, Payload
from cb_core.features.shedding.rules import TERMS, StoredRule
from cb_core.fleet import codec, policies, records, reports
from cb_core.fleet.circuits import FleetCircuit
from cb_core.fleet.settings import Settings
from cb_core.incoming.routes import Routes
from cb_core.stores.base import JournalEntry, Report
from cb_core.util import values
from cb_core.util.text import clean_name, matches, one_line
from tests.support.projects import ROOT

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)))

ODD = [None, True, False, -1, -3, -0.0, 2.5, 7, 10**30, math.inf, math.nan, "", "5", "123", [], {}]
SCALARS = st.sampled_from(ODD) | st.integers() | st.floats() | st.text(max_size=5)
JSON = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text(max_size=3), v))
UNITS = {"ms": Fraction(1, 1000), "s": 1, "m": 60, "min": 60, "mins": 60, "h": 3600, "d": 86400}
REFUSED = object()


def typed(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=7).map("".join)


def attempt(reader, *arguments):
    with suppress(ValueError):
        return reader(*arguments)
    return REFUSED


def exact(text):
    """The oracle for a number, which shares no code with the reader."""
    return Fraction(text) if text == text.strip() else Fraction("no number")


def seconds(text):
    with suppress(ValueError):
        return exact(text)
    *parts, rest = re.split("([a-z]+)", text)
    if rest or not parts or {"-", "+"} & set(text) or not UNITS.keys() >= set(parts[1::2]):
        raise ValueError(text)
    return sum(Fraction(n) * UNITS[unit] for n, unit in zip(parts[::2], parts[1::2], strict=True))


def share(text):
    return exact(text[:-1].rstrip()) / 100 if text.endswith("%") else exact(text)


@pytest.mark.parametrize(
    ("reader", "oracle", "allows", "endings"),
    [
        (values.duration, seconds, lambda n: 0 < n <= 365 * 86400, [*UNITS, "H", "x"]),
        (values.share, share, lambda n: 0 < n <= 1, ["%", "%", "0."]),
        (values.count, exact, lambda n: n % 1 == 0 and 1 <= n <= 10**9, ["000"]),
    ],
    ids=["duration", "share", "count"],
)
@fuzz
@given(data=st.data())
def test_a_number_is_read_as_exact_arithmetic_reads_it(reader, oracle, allows, endings, data):
    text = data.draw(typed(*"0115.,- ", "30", "\N{FULLWIDTH DIGIT TWO}", *endings))
    meant, found = attempt(oracle, text.strip().lower()), attempt(values.read, "f", text, reader)
    if meant is REFUSED or not allows(meant):
        assert found is REFUSED
    else:
        assert found == pytest.approx(float(meant), rel=1e-12, abs=1e-9)


@fuzz
@given(st.lists(st.tuples(*[st.integers(90, 610)] * 2), min_size=1, max_size=3), st.data())
def test_status_ranges_are_read_as_they_were_meant(spans, data):
    dash, comma = (data.draw(st.sampled_from(s)) for s in (["-", " - "], [",", ", ", ";", " "]))
    text = comma.join(f"{a}{dash}{b}" if a != b else str(a) for a, b in spans)
    meant = {code for a, b in spans for code in range(a, b + 1)}
    is_valid = all(100 <= a <= b <= 599 for a, b in spans)
    assert attempt(values.statuses, text) == (meant if is_valid else REFUSED)


@fuzz
@given(st.sampled_from(list(policy.FIELDS)), JSON | typed(*"015.-e%s, ", "5xx", "429", "off"))
@example("ramp_up", "-0")
@example("window", 1e-10)
def test_any_value_is_refused_by_name_or_can_be_typed_again_as_it_is_shown(field, value):
    try:
        (clean,) = policy.read_fields({field: value}).values()
    except ConfigError as error:
        assert str(error).startswith(f"Invalid {field}=")
    else:
        (again,) = policy.read_fields({field: policy.show_field(field, clean)}).values()
        assert again == (pytest.approx(clean, 1e-9, 1e-9) if type(clean) is float else clean)


def test_deep_nesting_is_no_crash():
    nested = ("[" * depth + "0" + "]" * depth for depth in range(100, 1100, 25))
    texts = [f'{{"policy": {{"failure_statuses": {value}}}}}' for value in nested]
    assert {attempt(policies.read, text) for text in texts} == {REFUSED}


def fits(pattern, text):
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text, re.S))


@fuzz
@given(typed(*"ab**?[."), typed(*"aab?[."))
def test_a_pattern_matches_as_a_regular_expression_would(pattern, name):
    assert matches(pattern, name) == fits(pattern, name)


@fuzz
@given(st.text(max_size=6) | typed(*"aA *\xdf\u0130\u0301\u0345\u1f88\u0390"))
def test_a_clean_name_stays_as_it_is(text):
    name = attempt(clean_name, text)
    assert name is REFUSED or clean_name(name) == name


@fuzz
@given(st.lists(typed(*"//ab**? "), max_size=3, unique=True), typed(*"/ab"), typed(*"ab"))
def test_a_request_gets_the_first_route_that_fits(patterns, path, view):
    path, table = f"/{path}", {pattern: f"b{n}" for n, pattern in enumerate(patterns)}
    fitting = [
        name
        for pattern, name in ((pattern.strip(), name) for pattern, name in table.items())
        if fits(pattern, path if "/" in pattern else view)
    ]
    try:
        found = Routes(Registry(), table).find(path, view)
    except ConfigError as error:
        assert "(in the route " in str(error)
    else:
        assert (found and found.ref.name) == next(iter(fitting), None)


def page(read):
    return lambda text: read(codec.load(text))


def read_delta(fields):
    told = layout.Delta("a")
    told.add(layout.Delta.read(fields))
    return told.minutes, told.failures, told.intervals


def read_components(fields):
    """Where `live_until` is not given, it is a sum."""
    found = codec.read(WorkerPage, fields)
    return found.at, found.service, found.components, fields.get("live_until") and found.live_until


def read_notes(text):
    """It refuses by giving no notes."""
    notes = Notes.read(text)
    return REFUSED if notes == Notes() else notes


READERS = {
    "breaker": policies.read,
    "settings": page(partial(Settings.read, offset=0)),
    "circuit": page(partial(FleetCircuit.read, offset=0)),
    "rule": page(partial(StoredRule.read, "r1", offset=0)),
    "Report": lambda text: reports.WorkerReport.read(Report("a", "w", text, 0), 0),
    "JournalEntry": lambda text: records.HistoryEntry.read(JournalEntry("1", "a", 0, True, text)),
    "minute": page(layout.Totals.read),
    "sparks": page(layout.read_spark),
    "spells": page(layout.read_intervals),
    "failures": page(layout.read_failures),
    "head": page(folding.FoldState.read),
    "deltas": page(read_delta),
    "order": page(partial(codec.read, Order)),
    "payload": Payload.read,
    "notes": read_notes,
    "components": page(read_components),
}


def real_data():
    """Yield what released versions wrote, and a circuit in the middle of a probe."""
    for path in sorted(ROOT.glob("tests/compat/samples/*/orm.json")):
        for model, rows in json.loads(path.read_text())["rows"].items():
            for row in rows:
                yield from ((k, json.loads(row[k])) for k in ("payload", "notes") if k in row)
                kind = row.get("kind") or row.get("shelf", model).split(":")[0]
                if kind in READERS and row["data"]:
                    data = json.loads(row["data"])
                    yield from ((kind, d) for d in (data.values() if kind == "deltas" else [data]))
    probing = Circuit(state=State.HALF_OPEN, leases=((1, 90.0),))
    yield (
        "circuit",
        json.loads(FleetCircuit(probing, "p", holders={1: ("w", 60.0)}).as_stored(0)[0]),
    )


def places(data, path=()):
    pairs = data.items() if type(data) is dict else enumerate(data) if type(data) is list else ()
    for key, value in pairs:
        yield (*path, key), value
        yield from places(value, (*path, key))


def edited(data, path, edit):
    copy = parent = json.loads(json.dumps(data))
    for key in path[:-1]:
        parent = parent[key]
    edit(parent, path[-1])
    return json.dumps(copy)


def leaves(value):
    """Return the numbers and texts in a reader's result, without copies and sums."""
    if isinstance(value, Window):
        value = value.buckets
    elif isinstance(value, layout.Totals):
        value = value.counts, value.latency
    elif dataclasses.is_dataclass(value):
        kept = {field.name for field in dataclasses.fields(value)} - {"stored", "unreadable"}
        value = [getattr(value, name) for name in kept]
    if isinstance(value, Mapping):
        value = [*value.values(), *(key for key in value if not isinstance(key, str))]
    if isinstance(value, list | tuple | set | frozenset):
        return set().union(*map(leaves, value))
    if isinstance(value, datetime) or value is REFUSED:
        return set()
    return {str(value).encode() if isinstance(value, bool) else value}  # True must not equal 1.


def says(value):
    """Return what a faithful reader may make of a value. A count loses its fraction."""
    if isinstance(value, str):
        return {value, one_line(value)}
    return leaves(value) | (
        {int(value)} if type(value) is float and math.isfinite(value) else set()
    )


REAL = list(real_data())
# Only a crash counts in values as people type them, which are tested above; in "details", which
# is passed on; in "pace" and "size", which are clamped; and in a call's arguments, of any type.
LENIENT = {"policy", "options", "tuning", *TERMS, "details", "pace", "size", "args", "kwargs"}
LENIENT |= {"inject", "limit", "load"}  # A fault is read as typed, and the others are passed on.
PLACES = {kind: [(d, *p) for k, d in REAL if k == kind for p in places(d)] for kind in READERS}


def check_one_change(kind, data, path, old, new):
    read = READERS[kind]
    found = attempt(read, edited(data, path, lambda parent, key: parent.__setitem__(key, new)))
    if found is REFUSED or LENIENT & set(path):
        return
    absent = attempt(read, edited(data, path, lambda parent, key: parent.pop(key)))
    news = leaves(found) - leaves(read(json.dumps(data))) - leaves(absent) - {0, "", -math.inf}
    is_alike = type(old) is type(new) or {type(old), type(new)} <= {int, float, type(None)}
    if is_alike and isinstance(new, list | dict):
        assert news <= set().union(*(says(value) for _, value in places(new))), (path, new)
    else:
        assert news <= (says(new) if is_alike else set()), (path, new)


@pytest.mark.parametrize("kind", READERS)
def test_each_stored_value_swapped_for_an_odd_one_is_refused_or_read_as_it_stands(kind):
    distinct = {path: (data, path, old) for data, path, old in PLACES[kind]}
    assert distinct
    for place in distinct.values():
        for new in ODD:
            check_one_change(kind, *place, new)


@fuzz
@given(st.sampled_from(list(READERS)), st.data(), JSON)
def test_so_is_one_swapped_for_any_other(kind, data, new):
    check_one_change(kind, *data.draw(st.sampled_from(PLACES[kind])), new)


@fuzz
@given(st.sampled_from(REAL), st.data(), st.text(max_size=4) | typed(*'"{}[],:-0e9\\'))
def test_torn_text_and_noise_never_crash_a_reader(real, data, noise):
    kind, text = real[0], json.dumps(real[1])
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    for damaged in (text[:start] + noise + text[end:], text[:start] + noise + text[start:], noise):
        found = attempt(READERS[kind], damaged)
        assert found is REFUSED or isinstance(json.loads(damaged), dict)


@pytest.mark.parametrize("key", ["01", " 1", "1_0", "-1", "9" * 30])
def test_a_numbered_key_must_be_a_plain_number_in_range(key):
    assert attempt(layout.Totals.read, {"latency": {"1": 2, key: 3}}) is REFUSED
    assert attempt(read_delta, {"minutes": {key: {}}}) is REFUSED


@pytest.mark.parametrize("row", [[1, 10**400, 0], [1, 0, 10**400]])
def test_a_spark_too_large_to_draw_is_refused(row):
    assert attempt(layout.read_spark, {"minutes": [row]}) is REFUSED
