"""Print the public API of a checkout, in the form of public_api.txt.

    python -m tests.compat.survey FOLDER

FOLDER may hold an earlier release, so nothing here imports the library before `main` has run.
"""

import dataclasses
import enum
import inspect
import json
import re
import sys
import tempfile
import tomllib
from abc import ABC
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Generic
from unittest import mock

from tests.compat import survey_running
from tests.compat.promises import lines

PROTOCOLS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")
_BARE = (ABC, Generic, object)  # Bases that give a value no behaviour.
HANDED_OUT = ("Breaker", "Component", "Control", "Permit")  # Users never call their constructors.
# They have no underscore, but are for the library's own modules, and the manual leaves them out.
INTERNAL = {
    "Backlog": {"of"},
    "HistoryEntry": {"read"},
    "ParkedCall": {"read"},
    "Policy": {"has_guards", "lease", "longest_cool_down"},
    "Rule": {"binds", "covers"},
}


def shown(value):
    """Write a default in the same way on every Python, and with no ", " in it."""

    def plain(item):
        if isinstance(item, set | frozenset):
            return sorted(item)
        return f"<{getattr(item, '__name__', type(item).__name__)}>"

    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, frozenset) and all(type(item) is int for item in value):
        firsts = sorted(n for n in value if n - 1 not in value)
        lasts = sorted(n for n in value if n + 1 not in value)
        value = [f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return json.dumps(value, default=plain, separators=(",", ":")).replace(", ", ",\\u0020")


def signature(function, *, is_method=False):
    given = list(inspect.signature(function).parameters.values())[is_method:]
    items = []
    for p in given:
        if p.kind is p.KEYWORD_ONLY and not any(item.startswith("*") for item in items):
            items.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        items.append(stars + p.name + ("" if p.default is p.empty else f"={shown(p.default)}"))
    if only_positional := sum(p.kind is p.POSITIONAL_ONLY for p in given):
        items.insert(only_positional, "/")
    return items


def is_ours(kind):
    return kind.__module__.startswith("cb_")


def bases(kind, public):
    """Return those that a user can name. Of another library's, only the nearest is our choice."""
    ours = [base for base in kind.__mro__ if is_ours(base)]
    theirs = {base for own in ours for base in own.__bases__ if not is_ours(base)}
    if issubclass(kind, BaseException):
        theirs |= {base for base in kind.__mro__ if base.__module__ == "builtins"}
    named = [f"{base.__module__.split('.')[0]}.{base.__name__}" for base in theirs]
    named += [base.__name__ for base in ours[1:] if base in public]
    unsaid = {"object", "BaseException", "abc.ABC", "typing.Generic", "django.MiddlewareMixin"}
    return sorted({name.removeprefix("builtins.") for name in named} - unsaid)


def members(name, kind):
    own = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        own |= {k: v for k, v in vars(base).items() if k[0] != "_" or k in PROTOCOLS}
    listed = []
    for key in sorted(own.keys() - INTERNAL.get(name, set())):
        member = own[key]
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            listed.append(f"async {key}" if inspect.iscoroutinefunction(function) else key)
            if key not in PROTOCOLS[1:]:
                is_method = not isinstance(member, staticmethod)
                yield f"def {name}.{key}", signature(function, is_method=is_method)
        elif isinstance(member, property | cached_property):
            listed.append(key)
    if listed:
        yield f"members {name}", listed


def describe(name, thing, public=()):
    if inspect.isfunction(thing):
        yield f"def {name}", signature(thing)
    elif isinstance(thing, enum.Enum):
        yield f"value {name}", [shown(thing.value)]
    elif inspect.isclass(thing):
        yield from describe_class(name, thing, public)
    else:
        theirs = [k for k in type(thing).__mro__ if not is_ours(k) and k not in _BARE]
        if theirs:
            yield f"value {name}", [f"{theirs[-1].__module__.split('.')[0]}.{theirs[-1].__name__}"]
        else:
            yield from members(name, type(thing))


def describe_class(name, kind, public):
    if found := bases(kind, public):
        yield f"bases {name}", found
    if issubclass(kind, enum.Enum):
        yield f"enum {name}", [f"{member.name}={shown(member.value)}" for member in kind]
        return
    is_record = dataclasses.is_dataclass(kind)
    if is_record:
        yield f"fields {name}", [f.name for f in dataclasses.fields(kind) if f.name[0] != "_"]
    # Of the records, users make only a Policy. The rest may gain a field that has no default.
    is_made_by_users = name == "Policy" if is_record else name not in HANDED_OUT
    maker = next(base for base in kind.__mro__ if "__init__" in vars(base))
    if is_made_by_users and is_ours(maker):
        yield f"def {name}", signature(kind.__init__, is_method=True)
    if name != "RedisStore" and not hasattr(kind, "_meta"):  # The manual excepts a store's methods.
        yield from members(name, kind)


def names(checkout):
    manual = (checkout / "docs/api.md").read_text(encoding="utf-8")
    listed = {
        module: set(getattr(import_module(module), "__all__", ()))
        for module in ("cb_core", "cb_core.testing")
    }
    for row in manual.split("## Public names\n")[1].split("\n## ")[0].splitlines():
        if row.startswith("| `"):
            modules, words = (re.findall("`(.*?)`", cell) for cell in row.split("|")[1:3])
            for module in modules:
                listed.setdefault(module, set()).update(words)
    things = {}
    for path, words in listed.items():
        module = import_module(path)
        there = sorted(word for word in words if hasattr(module, word))
        yield f"names {path}", there
        for word in there:
            is_unique = sum(word in others for others in listed.values()) == 1
            is_unique = is_unique or path == "cb_core.wsgi"  # It was recorded while it was.
            things[word if is_unique else f"{path}.{word}"] = getattr(module, word)
    public = [thing for thing in things.values() if inspect.isclass(thing)]
    for name, thing in things.items():
        yield from describe(name, thing, public)


def accepted(function, *arguments, **options):
    """Return the keys that a call checks its options against."""
    import cb_core

    values = sys.modules[cb_core.Policy.__module__].values  # Its path differs between releases.

    with mock.patch.object(values, "known_keys", wraps=values.known_keys) as check:
        function(*arguments, **options)
    return sorted(check.call_args_list[0].args[1])


def options():
    import flask

    import cb_core
    import cb_django.conf
    import cb_flask
    from cb_core.wsgi import BreakerMiddleware

    breakers, app = cb_core.Registry(), flask.Flask("shop")
    app.config["CIRCUIT_BREAKERS_STORE"] = "memory://"
    for name, thing in {
        "Registry": breakers,
        "CircuitBreakers": cb_flask.CircuitBreakers(),
        "breakers": cb_django.breakers,
        "RejectedError": cb_core.RejectedError("a"),
        "CallTimeoutError": cb_core.CallTimeoutError("a", 1),
    }.items():
        getattr(thing, "control", None)  # It is made on first use.
        yield f"attributes {name}", sorted(key for key in vars(thing) if key[0] != "_")
    yield "settings django", accepted(cb_django.conf.read)
    yield "settings flask", accepted(cb_flask.CircuitBreakers, app)
    for name in ("protect", "get", "adapter"):
        yield f"options {name}", accepted(getattr(breakers, name), "a", probe=True)
    yield "options defaults", accepted(cb_core.Registry, defaults={"jitter": 0})
    yield "options route", accepted(BreakerMiddleware, app, breakers, {"/": {"breaker": "a"}})
    yield "options reshed", accepted(breakers.control.reshed, breakers.control.shed(1).id, share=1)
    if hasattr(cb_core, "park"):
        park = cb_core.park
        yield "options park", [f"{key}={shown(getattr(park, key))}" for key in accepted(park)]
        component = breakers.supervise("b", start=object, on={})
        keys = accepted(breakers.supervise, "c", start=object, on={})
        defaults = dataclasses.asdict(component._plan.cool_down) | vars(component._plan)
        yield "options supervise", [f"{key}={shown(defaults[key])}" for key in keys]
        yield from members("Component.use()", type(component.use()))
    breakers.close()


def packaging(checkout):
    project = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    yield "package scripts", sorted(project["scripts"])
    yield "package extras", sorted(project["optional-dependencies"])
    source = "".join(p.read_text(encoding="utf-8") for p in checkout.glob("cb_django/*checks.py"))
    yield "django checks", sorted(set(re.findall(r'"(?:cb_django\.)?([A-Z]\d{3})"', source)))
    for name, path in project.get("entry-points", {}).get("pytest11", {}).items():
        plugin, host = import_module(path), mock.Mock()
        plugin.pytest_addoption(host)
        plugin.pytest_configure(host)
        fixtures = [k for k, v in vars(plugin).items() if "Fixture" in type(v).__name__]
        markers = [call.args[1] for call in host.addinivalue_line.call_args_list]
        yield "pytest plugin", [name]
        yield "pytest fixtures", sorted(key for key in fixtures if key[0] != "_")
        yield "pytest markers", [re.split("[:(]", marker)[0] for marker in markers]
        yield "pytest ini", [ini(*call.args, **call.kwargs) for call in host.addini.call_args_list]
        with suppress(AttributeError):  # Then the fixture is reported as gone.
            yield "def breaker_override", signature(next(plugin.breaker_override.__wrapped__()))


def ini(name, help, type=None, default=None):
    return f"{name}:{type}={shown(default)}"


def main(checkout):
    checkout = Path(checkout).resolve()
    sys.path.insert(0, str(checkout))
    import cb_core

    if not Path(cb_core.__file__).is_relative_to(checkout):
        sys.exit(f"cb_core came from {cb_core.__file__}, not from {checkout}.")
    with tempfile.TemporaryDirectory() as scratch:
        found = dict(survey_running.everything(Path(scratch), shown))
        found.update([*names(checkout), *options(), *packaging(checkout)])
    print("\n".join(lines(found)))


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
