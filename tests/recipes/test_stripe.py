"""The Stripe recipe, with the real SDK pointed at loopback."""

import pytest
import requests
import stripe

from cb_core import CallRejected, CircuitOpenError, find_rejection
from cb_django.middleware import CircuitBreakerMiddleware
from tests.recipes.pages import recipe

CARD_ERROR = {"error": {"type": "card_error", "code": "card_declined", "message": "Declined."}}
OTHER_ERROR = {"error": {"type": "api_error", "message": "No."}}


@pytest.fixture
def shop(load, upstream, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))  # The SDK keeps an id there.
    monkeypatch.setattr(stripe.HTTPClient, "INITIAL_DELAY", 0)
    module = load(recipe("integrations.md", "Stripe"))
    with module.session:
        module.client = module.make_client("sk_test_dummy", base_addresses={"api": upstream.url})
        module.pay = lambda client=module.client, order=7: module.charge(
            client, order, 500, "pm_card"
        )
        yield module


def other_client(upstream, session, retries=0, **options):
    return stripe.StripeClient(
        "sk_test_dummy",
        base_addresses={"api": upstream.url},
        http_client=stripe.RequestsClient(session=session, **options),
        max_network_retries=retries,
    )


def failures(breakers):
    return breakers.control.status("stripe").failures


def test_a_payment_goes_through_with_its_key(shop, upstream):
    upstream.answer(200, {"object": "payment_intent", "id": "pi_1", "status": "succeeded"})
    assert shop.pay() == "succeeded"
    assert upstream.headers[0]["Idempotency-Key"] == "pay-7"


def test_declined_cards_are_no_outage(shop, upstream, breakers):
    upstream.answer(402, CARD_ERROR)
    assert [shop.pay() for _ in range(10)] == ["declined"] * 10
    assert failures(breakers) == 0


@pytest.mark.parametrize(
    ("status", "error", "counted"),
    [
        (400, stripe.InvalidRequestError, 0),
        (429, stripe.RateLimitError, 0),
        (500, stripe.APIError, 3),  # With the SDK's two retries.
        ("drop", stripe.APIConnectionError, 3),
    ],
)
def test_what_counts(shop, upstream, breakers, status, error, counted):
    upstream.answer(status, OTHER_ERROR)
    with pytest.raises(error):
        shop.pay()
    assert (failures(breakers), upstream.hits) == (counted, counted or 1)


def test_a_timeout_counts(shop, upstream, breakers):
    upstream.answer("hang")
    with pytest.raises(stripe.APIConnectionError, match="Timeout"):
        shop.pay(other_client(upstream, shop.session, timeout=0.05))
    assert failures(breakers) == 1


def test_the_sdks_timeout_overrides_the_default(shop, upstream, monkeypatch):
    timeouts, send = [], requests.adapters.HTTPAdapter.send

    def noted(self, request, **options):
        timeouts.append(options["timeout"])
        return send(self, request, **options)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", noted)
    upstream.answer(402, CARD_ERROR)
    shop.pay()
    shop.pay(other_client(upstream, shop.session))
    assert timeouts == [(3, 30), 80]


def test_an_outage_ends_in_a_wrapped_rejection_that_is_still_a_503(shop, upstream, rf):
    upstream.answer(500, OTHER_ERROR)
    pytest.raises(stripe.APIError, shop.pay, order=1)
    pytest.raises(stripe.APIConnectionError, shop.pay, order=2)  # Its last retry is refused.
    assert shop.pay(order=3) == "not sent"
    with pytest.raises(stripe.APIConnectionError) as caught:
        shop.client.v1.customers.list()
    assert isinstance(find_rejection(caught.value), CircuitOpenError)
    assert upstream.hits == 5
    middleware = CircuitBreakerMiddleware(lambda request: None)
    assert middleware.process_exception(rf.get("/"), caught.value).status_code == 503


def test_the_sdks_retries_each_count_and_hide_no_sent_attempt(shop, upstream, breakers, events):
    breakers.get("stripe", failure_threshold=2)
    upstream.answer(500, OTHER_ERROR)
    with pytest.raises(stripe.APIConnectionError, match="was sent"):
        shop.pay(other_client(upstream, shop.session, retries=3))
    assert (upstream.hits, failures(breakers)) == (2, 2)
    assert sum(isinstance(event, CallRejected) for event in events) == 1


def test_under_protect_the_sdks_retries_are_one_call(shop, upstream, breakers):
    with requests.Session() as session:
        client = other_client(upstream, session, retries=2)
        create = breakers.protect("stripe", failure_threshold=1)(client.v1.payment_intents.create)
        upstream.answer(402, CARD_ERROR)
        with pytest.raises(stripe.CardError):
            create({})
        upstream.answer(500, OTHER_ERROR)
        with pytest.raises(stripe.APIError):
            create({})
        with pytest.raises(CircuitOpenError):
            create({})
    assert (upstream.hits, failures(breakers)) == (1 + 3, 1)
