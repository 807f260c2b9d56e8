"""`protect` refuses a fallback that no call of its function could reach."""

import functools
from unittest import mock

import pytest
import wrapt

from cb_core import ConfigError, last_good
from tests.support.calls import Down, boom


@pytest.mark.parametrize(
    ("fn", "fallback"),
    [
        (lambda: 1, lambda: 2),
        (lambda order: 1, lambda error: 2),
        (lambda order: 1, lambda order: 2),
        (lambda order: 1, lambda error, order, user: 2),
        (lambda order: 1, lambda error, order, *, user: 2),
        (lambda order, /: 1, lambda error, *, order: 2),
        (lambda order, *, user: 1, lambda error, order: 2),
        (lambda *, user: 1, lambda error, customer: 2),
        (lambda self, order: 1, lambda error, order: 2),
        (lambda order, *more: 1, lambda error: 2),
        (lambda *args, **kwargs: 1, lambda: 2),
        (lambda order: 1, functools.partial(lambda error, order: 2, "error")),
        (functools.partial(lambda shop, order: 1, "shop"), lambda error, shop, order: 2),
        (staticmethod(lambda order: 1), lambda error: 2),
        (classmethod(lambda cls, order: 1), lambda error, order: 2),
        (mock.Mock(), lambda: 2),
    ],
)
def test_a_fallback_that_can_take_no_call_is_refused(breakers, fn, fallback):
    for given in (fallback, {KeyError: last_good("1m"), Down: fallback}):
        with pytest.raises(ConfigError, match="cannot take a call"):
            breakers.protect("a", fallback=given)(fn)


def function(order: int, *, user: str = "") -> None: ...
async def coroutine(order: int, *, user: str = "") -> None: ...
def generator(order: int, *, user: str = ""):
    yield


def sorry(error: Exception) -> None: ...


@pytest.mark.parametrize("fn", [function, coroutine, generator])
def test_the_error_names_the_fallback_and_what_it_must_take(breakers, fn):
    with pytest.raises(ConfigError) as caught:
        breakers.protect("a", fallback=sorry)(fn)
    assert str(caught.value) == (
        f"Invalid fallback=sorry: it takes (error), so it cannot take a call of {fn.__name__}. "
        "It must take the error and then the call's arguments: (error, order, *, user=...)."
    )


def supplies_user(fn):
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, "user", **kwargs))


@wrapt.decorator
def proxy_supplies_user(fn, instance, args, kwargs):
    return fn(*args, "user", **kwargs)


class Shop:
    def charge(self, order):
        raise Down

    def __call__(self, error, order):
        return 2


@pytest.mark.parametrize(
    ("fn", "fallback", "args", "kwargs"),
    [
        (lambda order: boom(), lambda error, other_name: 2, [1], {}),
        (lambda order: boom(), lambda *args: 2, [1], {}),
        (lambda order: boom(), lambda error, **kwargs: 2, [], {"order": 1}),
        (lambda order: boom(), lambda error, order, user=None: 2, [1], {}),
        (lambda order, user=None: boom(), lambda error, order: 2, [1], {}),
        (lambda order, user=None: boom(), lambda error, order, user: 2, [1, 2], {}),
        (lambda *, user: boom(), lambda error, user: 2, [], {"user": 1}),
        (lambda *args: boom(), lambda error, a, b, c: 2, [1, 2, 3], {}),
        (lambda **kwargs: boom(), lambda error, *, user: 2, [], {"user": 1}),
        (lambda error: boom(), lambda _, error: 2, [1], {}),
        (supplies_user(lambda order, user: boom()), lambda error, order: 2, [1], {}),
        (proxy_supplies_user(lambda order, user: boom()), lambda error, order: 2, [1], {}),
        (lambda order: boom(), supplies_user(lambda error, order, user: 2), [1], {}),
        (
            lambda order: boom(),
            functools.partial(proxy_supplies_user(lambda error, order, user: 2)),
            [1],
            {},
        ),
        (lambda order: boom(), functools.partial(lambda n, error, order: n, 2), [1], {}),
        (Shop().charge, Shop(), [1], {}),
        (Shop.charge, lambda error, shop, order: 2, [Shop(), 1], {}),
        (lambda order: boom(), mock.Mock(return_value=2), [1], {}),
        (mock.Mock(side_effect=Down), lambda error, order: 2, [1], {}),
        (getattr, lambda error, owner, name: 2, [1, "missing"], {}),
    ],
)
def test_a_fallback_that_can_take_some_call_answers_it(breakers, fn, fallback, args, kwargs):
    assert breakers.protect("a", fallback={Exception: fallback})(fn)(*args, **kwargs) == 2


def test_a_built_in_without_a_signature_may_be_a_fallback(breakers):
    assert breakers.protect("a", fallback={Down: type})(lambda: boom())() is Down
