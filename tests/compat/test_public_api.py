"""The public API keeps every promise in public_api.txt. promises.py says how to add some."""

import dataclasses

import pytest

from tests.compat import promises
from tests.compat.promises import COMMAND, RECORD, broken, parse, unrecorded
from tests.compat.survey import describe, signature
from tests.compat.survey_running import shape


@pytest.fixture(scope="module")
def found():
    return promises.survey()


@pytest.fixture(scope="module")
def recorded():
    return parse(RECORD.read_text(encoding="utf-8"))


def test_every_promise_is_kept(recorded, found):
    breaks = broken(recorded, found)
    assert not breaks, "\n".join(["This breaks programs that use the library:", *breaks])


def test_everything_public_is_recorded(recorded, found):
    new = unrecorded(recorded, found)
    assert not new, "\n".join([f"If these are meant to be public, run: {COMMAND}", *new])


def test_every_commands_json_is_surveyed(found):
    surveyed = {key.split()[1] for key in found if key.startswith("json ")}
    assert not set(found["cli commands"]) - surveyed, "add it to RUNS in survey_running.py"


def of_signature(text):
    return {"def f": signature(eval(f"lambda {text}: None"))}


def as_recorded(found):
    return parse("\n".join(promises.lines(found)))


@pytest.mark.parametrize(
    ("before", "after", "why"),
    [
        ("a, b", "a", "b is gone"),
        ("a, b=1", "a, c=1", "b is gone"),
        ("*, a=1", "*, b=1, **rest", "a is gone"),
        ("a, b", "b, a", "a has moved"),
        ("a, b=1", "a, c=2, b=1", "b has moved"),
        ("a, b=1", "a, *, b=1", "b has moved"),
        ("a", "a, /", "a is gone"),
        ("a", "a, b", "b is new and required"),
        ("", "*, b", "b is new and required"),
        ("a=1", "a=2", "the default of a is no longer 1"),
        ("a=1", "a=True", "the default of a is no longer 1"),
        ("a=None", "a", "the default of a is no longer null"),
        ("a=('x, y', 1)", "a=('x, y', 2)", 'the default of a is no longer ["x,\\u0020y",1]'),
        ("*rest", "", "it no longer takes * arguments"),
        ("*rest, **options", "*rest", "it no longer takes ** arguments"),
        ("*rest", "a=1, *rest", "a takes the first of the * arguments"),
    ],
)
def test_a_change_that_breaks_a_call_is_caught(before, after, why):
    assert f"def f: {why}" in broken(as_recorded(of_signature(before)), of_signature(after))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a", "a, b=1"),
        ("", "*, b=1"),
        ("a", "a=1"),
        ("a=1", "a=1.0"),
        ("a, /", "b, /"),
        ("a, /", "a"),
        ("*, a, b=1", "*, b=1, c=2, a"),
        ("*, a=1", "a=1"),
        ("*args, **kwargs", "*rest, a=1, **options"),
    ],
)
def test_a_change_that_breaks_no_call_passes(before, after):
    old, new = as_recorded(of_signature(before)), of_signature(after)
    assert broken(old, new) == unrecorded(old, new) == []


def test_a_record_may_gain_a_field_but_not_lose_one():
    small, large = (
        dict(describe("Row", dataclasses.make_dataclass("Row", fields)))
        for fields in (["a"], ["a", "b"])
    )
    assert broken(as_recorded(small), large) == unrecorded(as_recorded(small), large) == []
    assert broken(as_recorded(large), small) == ["fields Row: b is gone"]


@pytest.mark.parametrize(
    ("after", "breaks"),
    [
        ([{"a": 0.5, "b": "now set", "c": {"d": True, "e": 1}, "f": 1}], []),
        ([{"a": 1, "c": {"d": True}}], ["json list $[]: b is gone"]),
        ([{"a": 1, "b": None, "c": {"e": True}}], ["json list $[].c: d:bool is gone"]),
        ([{"a": "1", "b": None, "c": {"d": True}}], ["json list $[]: a:number is gone"]),
        ({"rows": []}, ["json list $[]: it is gone", "json list $[].c: it is gone"]),
    ],
)
def test_json_may_gain_a_key_but_not_lose_one_or_change_its_type(after, breaks):
    old = as_recorded(dict(shape("list", [{"a": 1, "b": None, "c": {"d": True}}])))
    assert sorted(broken(old, dict(shape("list", after)))) == sorted(breaks)


@pytest.mark.parametrize(
    ("key", "item"),
    [
        ("names cb_core", "Registry"),
        ("members Control", "force_open"),
        ("bases ConfigError", "ValueError"),
        ("flags list", "--watch"),
        ("json show $", "mode:text"),
    ],
)
def test_a_loss_from_the_real_api_is_caught(recorded, found, key, item):
    less = {**found, key: [each for each in found[key] if each != item]}
    assert f"{key}: {item} is gone" in broken(recorded, less)


def test_a_new_name_or_subject_must_be_recorded():
    found = {"names m": ["a", "b"], "def b": []}
    assert unrecorded(parse("names m: a"), found) == ["def b:", "names m: b"]


def test_the_command_only_adds_lines(tmp_path):
    record = tmp_path / "record.txt"
    old = ["def f | g: a", "names gone: a", "names m: f, g"]
    record.write_text("\n".join(old))
    found = {"def f": ["a", "b=1"], "def g": ["renamed"], "names m": ["f", "g", "h"]}
    breaks = ["def g: a is gone", "def g: renamed is new and required", "names gone: it is gone"]
    for _ in range(2):
        assert promises.add(record, found) == breaks
        assert record.read_text().splitlines() == sorted([*old, "def f: a, b=1", "names m: h"])
