"""Which rules shed the cache, mail and replicas."""

import re

import django
import pytest
from django.core import mail
from django.core.cache import caches

from cb_core import LoadShedError
from cb_core.features.shedding import operations
from cb_core.features.shedding.operations import DEFAULT_TERMS
from cb_core.features.shedding.rules import read_terms
from cb_core.operator.context import Operator

pytestmark = pytest.mark.filterwarnings(
    "ignore::PendingDeprecationWarning", "ignore::DeprecationWarning"
)
MAIL = "cb_django.mail.ProtectedEmailBackend"


@pytest.fixture
def calls(settings, breakers, monkeypatch):
    """Give a call to each kind of breaker, by name."""
    monkeypatch.setitem(settings.DATABASES, "replica", {})
    cache = {
        "BACKEND": "cb_django.cache.ProtectedCache",
        "WRAPS": "django.core.cache.backends.locmem.LocMemCache",
    }
    settings.CACHES = {"default": cache, "other": {**cache, "BREAKER": "Prices"}}
    settings.CIRCUIT_BREAKERS = {"MAIL": {"wraps": "django.core.mail.backends.locmem.EmailBackend"}}
    settings.MAILERS = {"default": {"BACKEND": MAIL}}
    if django.VERSION < (6, 1):
        del settings.MAILERS
        settings.EMAIL_BACKEND = MAIL
    return {
        "cache": lambda: caches["default"].set("a", 1),
        "prices": lambda: caches["other"].set("a", 1),
        "mail": lambda: mail.send_mail("Error", "Text", "a@shop.invalid", ["b@shop.invalid"]),
        "db/replica": lambda: breakers.get("db/replica").call(int),
        "db/orders": lambda: breakers.get("db/orders").call(int),  # The project's own.
    }


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ("*", {"db/orders"}),
        ("*/*", {"db/orders"}),
        ("*, mail", {"db/orders", "mail"}),
        ("cache*, prices", {"cache", "prices"}),
        ("db/*", {"db/orders", "db/replica"}),
    ],
)
def test_only_a_rule_that_names_them_sheds_them(calls, breakers, named, expected):
    breakers.control.shed("100%", breakers=named)
    shed = set()
    for name, call in calls.items():
        try:
            call()
        except LoadShedError:
            shed.add(name)
    assert shed == expected


def test_the_preview_says_what_is_left_alone(calls, breakers):
    for call in calls.values():
        call()
    preview = operations.preview(
        Operator.of(breakers), read_terms({**DEFAULT_TERMS, "share": "40%"})
    )
    assert {hit.name for hit in preview.hits} & {*calls} == {"db/orders"}
    (spared,) = [text for text in preview.warnings if text.startswith("Only a rule that names")]
    # The project's breakers also have the mailers that other tests declared.
    assert re.sub(r"mail/\S+, ", "", spared).endswith(" sheds cache, db/replica, mail, prices.")
