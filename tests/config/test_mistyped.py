import pytest
from requests import Session

from tests.support.http import Canned


@pytest.fixture
def configured(make_registry):
    return lambda *names: make_registry(breakers={name: {"window": 5} for name in names})


@pytest.mark.parametrize(
    "given", ["crad-api", "car-api", "cards-api", "cart-api", "card_api", "CardAPI", "card api"]
)
def test_a_slip_in_the_settings_is_logged_once_at_the_first_call(configured, caplog, given):
    breakers = configured(given)
    call = breakers.protect("card-api")(lambda: 0)
    assert caplog.messages == []
    call(), call(), breakers.get("card-api").call(int)
    (warning,) = caplog.messages
    assert f"{given.lower()!r}, but the code uses 'card-api'" in warning


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("search", "payments"),
        ("shard1", "shard2"),
        ("shard-1", "shard-11"),
        ("tax-uk", "tax-us"),
        ("sms", "sns"),
        ("payments-read", "payments"),
    ],
)
def test_a_name_that_other_code_may_use_is_not_reported(configured, caplog, given, used):
    configured(given).get(used).call(int)
    assert caplog.messages == []


def test_two_real_names_may_look_alike(configured, caplog):
    breakers = configured("orders")
    first, _ = breakers.get("order"), breakers.get("orders")
    first.call(int)
    configured("order", "orders").get("order").call(int)
    assert caplog.messages == []


def test_names_that_an_adapter_makes_are_not_reported(configured, caplog):
    breakers = configured("mail.test:443")
    with Session() as session:
        session.mount("https://", breakers.adapter(inner=Canned()))
        for url in ("https://email.test/", "https://mail.test/"):
            session.get(url)
    breakers.get("mail-test:443").call(int)
    assert caplog.messages == []
