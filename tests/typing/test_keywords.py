"""The keywords that type checkers see are those that the program takes."""

import ast
import inspect
from types import NoneType
from typing import get_args

import pytest

from cb_core import ConfigError
from cb_core.circuit import policy
from cb_core.circuit.declaration import CALL_SITE_OPTIONS
from cb_core.circuit.keywords import PolicyFields
from cb_core.features import parking
from cb_core.outgoing import aiohttp, httpx, requests
from cb_core.registry.keywords import AdapterOptions, Options, ProtectOptions, WrapOptions

OPTIONS = {*policy.FIELDS, *CALL_SITE_OPTIONS}
OF_CLIENTS = {key for client in (aiohttp, httpx, requests) for key in client.WrappedMethod.defaults}


@pytest.mark.parametrize(
    ("keywords", "taken"),
    [
        (PolicyFields, {*policy.FIELDS}),
        (Options, OPTIONS),
        (ProtectOptions, OPTIONS - {"fallback"} | {"key"}),
        (WrapOptions, OPTIONS | OF_CLIENTS),
        (AdapterOptions, OPTIONS | {"default_timeout", *requests._POOLING}),
    ],
)
def test_each_option_is_an_optional_keyword(keywords, taken):
    assert keywords.__optional_keys__ == taken
    assert not keywords.__required_keys__


@pytest.mark.parametrize("field", policy.FIELDS)
def test_a_field_is_typed_to_take_none_only_if_it_does(field):
    if NoneType in get_args(PolicyFields.__annotations__[field]):
        assert field in policy.read_fields({field: None})
    else:
        with pytest.raises(ConfigError):
            policy.read_fields({field: None})


def test_each_option_of_park_is_a_keyword():
    nodes = ast.walk(ast.parse(inspect.getsource(parking.Park)))
    (typed,) = [n for n in nodes if isinstance(n, ast.FunctionDef) and n.name == "__call__"]
    assert {each.arg for each in typed.args.kwonlyargs} == {"name", *parking._READERS}
