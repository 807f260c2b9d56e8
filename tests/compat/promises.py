"""Compare the public API with the promises in public_api.txt, and add to them.

    python -m tests.compat.promises

A line there is `KIND SUBJECT | SUBJECT: ITEM, ITEM`, and every line must hold. This command only
adds lines, so a signature that has grown has several.
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.support.projects import ROOT, python

RECORD = Path(__file__).with_name("public_api.txt")
COMMAND = "python -m tests.compat.promises"
HEADER = f"# What users rely on. Never edit or remove a line. To add some: {COMMAND}\n"
# A recorded subject of these kinds may gain items unrecorded, as a signature gains an option.
MAY_GROW = ("def", "fields", "options", "json", "csv", "bases")


def survey(checkout=ROOT):
    """Return the items of each subject. Django and the library start afresh for it."""
    return dict(parse(python("-m", "tests.compat.survey", checkout).stdout))


def parse(text):
    promises = []
    for line in text.splitlines():
        if line and not line.startswith("#"):
            head, _, items = f"{line} ".partition(": ")
            kind, subjects = head.split(" ", 1)
            listed = items.strip().split(", ") if items.strip() else []
            promises += [(f"{kind} {subject}", listed) for subject in subjects.split(" | ")]
    return promises


def lines(found):
    """Subjects that have the same items share a line."""
    shared = defaultdict(list)
    for key, items in sorted(found.items()):
        kind, subject = key.split(" ", 1)
        shared[kind, ", ".join(items)].append(subject)
    return [f"{k} {' | '.join(s)}: {items}".rstrip() for (k, items), s in shared.items()]


class Parameter(NamedTuple):
    name: str
    position: int | None
    by_name: bool
    default: str | None


def parameters(items):
    """Read a signature as Python writes it. Return its parameters, and which of * and ** it has."""
    found, stars, is_positional = [], set(), True
    only_positional = items.index("/") if "/" in items else 0
    for item in items:
        name, has_default, default = item.partition("=")
        if name.startswith("*"):
            is_positional = False
            stars |= {"**" if name.startswith("**") else "*"} if name != "*" else set()
        elif name != "/":
            position = len(found) if is_positional else None
            by_name = len(found) >= only_positional
            found.append(Parameter(name, position, by_name, default if has_default else None))
    return found, stars


def signature_breaks(promised, found):
    (before, old_stars), (now, stars) = parameters(promised), parameters(found)
    yield from (f"it no longer takes {star} arguments" for star in sorted(old_stars - stars))
    named = {p.name: p for p in now if p.by_name}
    placed = {p.position: p for p in now}
    kept = set()
    for old in before:
        new = named.get(old.name) if old.by_name else placed.get(old.position)
        kept.add(new)
        if new is None:
            yield f"{old.name} is gone"
        elif old.position not in (None, new.position):
            yield f"{old.name} has moved"
        elif old.default not in (None, new.default):
            yield f"the default of {old.name} is no longer {old.default}"
    for new in (p for p in now if p not in kept):
        if new.default is None:
            yield f"{new.name} is new and required"
        elif "*" in old_stars and new.position is not None:
            yield f"{new.name} takes the first of the * arguments"


def implied(key, items):
    """A JSON key that was seen only as null has no type, and any type keeps that promise."""
    return {*items, *(item.split(":")[0] for item in items if key.startswith("json "))}


def broken(promises, found):
    breaks = []
    for key, items in promises:
        if key not in found:
            breaks.append(f"{key}: it is gone")
        elif key.startswith("def "):
            breaks += [f"{key}: {why}" for why in signature_breaks(items, found[key])]
        else:
            there = implied(key, found[key])
            breaks += [f"{key}: {item} is gone" for item in items if item not in there]
    return breaks


def additions(promises, found):
    """Return what is not promised yet. A subject with a broken promise gets no other."""
    new = {}
    for key, items in found.items():
        own = [promise for promise in promises if promise[0] == key]
        if broken(own, found) or (key, items) in own:
            continue
        known = implied(key, [item for _, promised in own for item in promised])
        fresh = items if key.startswith("def ") else [item for item in items if item not in known]
        if fresh or not own:
            new[key] = fresh
    return new


def unrecorded(promises, found):
    known = {key for key, _ in promises if key.split()[0] in MAY_GROW}
    return lines({k: items for k, items in additions(promises, found).items() if k not in known})


def add(record, found):
    """Return the promises that are broken. They stay in the record."""
    text = record.read_text(encoding="utf-8") if record.exists() else HEADER
    promises = parse(text)
    grown = [*text.splitlines(), *lines(additions(promises, found))]
    record.write_text("\n".join(sorted(grown)) + "\n", encoding="utf-8")
    return broken(promises, found)


if __name__ == "__main__":
    sys.exit("\n".join(add(RECORD, survey())) or None)
