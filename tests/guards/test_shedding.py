import pickle
from contextlib import suppress

import pytest
import requests

from cb_core import ConfigError, LoadShedError, priority
from cb_core.features.shedding import operations
from cb_core.features.shedding.operations import DEFAULT_TERMS, MOST_RULES
from cb_core.features.shedding.rules import read_terms
from cb_core.operator.context import Operator
from cb_core.stores import MemoryStore
from cb_core.stores.base import Record
from tests.support.calls import rejection, succeed
from tests.support.http import Canned


@pytest.fixture
def worker(make_registry, clock):
    store = MemoryStore(clock)
    return lambda **options: make_registry(store, **options)


def work():
    return None


def shed_of(call, times=1000):
    shed = 0
    for _ in range(times):
        try:
            call()
        except LoadShedError:
            shed += 1
    return shed


def about(number):
    return pytest.approx(number, abs=5)


def test_each_named_priority_is_shed_at_the_share(breakers):
    plain, critical = breakers.protect("a")(work), breakers.protect("a", priority="critical")(work)
    plain()
    breakers.control.shed("40%", reason="storage is slow")
    with priority("low"):
        assert (shed_of(plain), shed_of(critical)) == (about(400), 0)
    with priority("critical"):
        assert shed_of(plain) == 0
    assert shed_of(plain) == about(400)
    status = breakers.get("a").status()
    assert (status.state, status.failures) == ("closed", 0)
    assert status.shed == status.rejections == about(800)


def test_a_page_that_makes_two_calls_does_not_always_lose_the_same_one(breakers):
    call = breakers.protect("a")(work)
    breakers.control.shed(0.5)
    outcomes = [shed_of(call, 1) for _ in range(2000)]
    assert (sum(outcomes[::2]), sum(outcomes[1::2])) == (about(500), about(500))


def test_the_rejection_says_why_and_a_fallback_answers_it(breakers, mount):
    breakers.control.shed(1, duration=2, reason="storage is slow")
    error = pickle.loads(pickle.dumps(rejection(breakers.get("a"))))
    assert (type(error), error.retry_after) == (LoadShedError, pytest.approx(2))
    assert "shedding 100% of normal calls (storage is slow)" in str(error)
    assert breakers.get("a", fallback=type).call(int) is LoadShedError
    with pytest.raises(requests.ConnectionError) as caught:
        mount(inner=Canned()).get("http://a.invalid/")
    assert isinstance(caught.value, LoadShedError)


def test_rules_choose_by_breaker_and_service_and_cover_later_names(worker, clock):
    shop, billing = worker(service="Shop"), worker(service="billing")
    worker().control.shed(1, breakers=" Storage/*, search ", services=["SH*"])
    calls = [(shop, "storage/new"), (shop, "search"), (shop, "mail"), (billing, "search")]
    assert [shed_of(home.protect(name)(work), 1) for home, name in calls] == [1, 1, 0, 0]


def test_the_largest_share_applies_and_a_rule_can_change_end_and_expire(breakers, clock):
    call, control = breakers.protect("a")(work), breakers.control
    small, large = control.shed(0.2, duration="1m"), control.shed(0.5, reason="why")
    control.shed(0.9, priorities="low")
    assert shed_of(call) == about(500)
    assert control.reshed(large.id.upper(), share="70%").reason == "why"
    assert shed_of(call) == about(700)
    control.unshed(large.id)
    clock.advance(59.9)
    assert (shed_of(call), control.rules()[1].id) == (about(200), small.id)
    clock.advance(0.11)
    assert (shed_of(call), len(control.rules())) == (0, 1)
    actions = [entry.action for entry in control.history("a")]
    assert actions == ["expire", "unshed", "reshed", *["shed"] * 3]


def test_a_rule_is_in_the_history_of_the_breakers_that_it_fits(breakers, events):
    breakers.control.shed(0.5, breakers="a*", actor="ann")
    assert [len(breakers.control.history(name)) for name in ("ab", "b")] == [1, 0]
    assert (events[0].action, events[0].actor, events[0].details["share"]) == ("shed", "ann", 0.5)


def test_forced_closed_is_shed_shadow_only_counts_and_a_nested_call_is_shed_once(breakers):
    breakers.control.shed(0.5)
    breakers.control.force_close("forced")
    breakers.control.shadow("shadow")
    nested = breakers.protect("nested")(breakers.protect("nested")(work))
    calls = [breakers.protect("forced")(work), breakers.protect("shadow")(work), nested]
    assert list(map(shed_of, calls)) == [about(500), 0, about(500)]
    assert breakers.get("shadow").status().shadow_rejections == about(500)


def test_slow_breakers_are_shed_and_remembered_also_by_a_new_worker(worker, clock):
    def taking(home, name, seconds):
        return lambda: home.get(name).call(clock.advance, seconds)

    first = worker()
    for name, seconds in [("slow", 0.6), ("fast", 0.4)]:
        shed_of(taking(first, name, seconds), 10)
    first.control.shed(1, slower_than="500ms")
    for _ in range(3):
        for home in (first, worker()):
            assert [shed_of(taking(home, name, 0.4), 9) for name in ("slow", "fast")] == [9, 0]
        clock.advance("1h")
    assert 0 < shed_of(taking(first, "fast", 2), 100) < 100  # It has become slow.


def test_the_preview_counts_the_calls_that_the_terms_fit(worker, clock):
    shop, billing = worker(service="shop"), worker(service="billing")
    calls = [
        *[shop.protect("storage", priority="low")(work)] * 3,
        *[shop.protect("storage", priority="critical")(work)] * 2,
        shop.protect("storage")(work),
        billing.protect("storage")(work),
        shop.protect("mail")(work),
    ]
    for _ in range(500):
        for call in calls:
            call()
        clock.advance(0.1)

    def preview(**terms):
        return operations.preview(
            Operator.of(shop), read_terms({**DEFAULT_TERMS, "share": 0.5, **terms})
        )

    billing.close()
    for terms, names, per_second in [
        ({}, ["storage", "mail"], (30 + 10 + 10 + 10) / 2),
        ({"breakers": "sto*", "priorities": "low"}, ["storage"], 30 / 2),
        ({"services": "billing"}, ["storage"], 10 / 2),
    ]:
        found = preview(**terms)
        assert ([hit.name for hit in found.hits], found.warnings) == (names, [])
        assert found.shed_per_second == pytest.approx(per_second, rel=0.05)
    assert "No service matches 'shp'" in preview(services="shp").warnings[0]
    assert "No breaker fits all" in preview(slower_than=1).warnings[0]


def test_a_rule_survives_a_flushed_store_and_its_end_does_too(make_registry, clock):
    store = MemoryStore(clock)
    operator, idle = make_registry(store), make_registry(store)
    kept, ended = operator.control.shed(0.1), operator.control.shed(1)
    assert len(idle.control.rules()) == 2
    operator.control.unshed(ended.id)
    store.__init__(clock)
    for home in (idle, operator):
        home.control.rules()
    assert [rule.id for rule in make_registry(store).control.rules()] == [kept.id]


def test_a_damaged_rule_sheds_nothing_and_spoils_nothing(make_registry, clock, caplog):
    store = MemoryStore(clock)
    store.write([Record("rule", "r1", '{"share": 7}')], [])
    breakers = make_registry(store)
    succeed(breakers.get("a"))
    assert (breakers.control.rules(), len(breakers.control.statuses())) == ([], 1)
    assert "rule record is damaged" in caplog.text


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda c: c.shed(40), "write 40% or 0.4"),
        (lambda c: c.shed(0), "above 0"),
        (lambda c: c.shed(1, priorities="urgent"), "expected low, normal or critical"),
        (lambda c: c.shed(1, priorities=[]), "from 1 to 50"),
        (lambda c: c.shed(1, services=["\n\0"]), "Invalid services"),
        (lambda c: c.shed(1, breakers=None), "text or a list"),
        (lambda c: c.shed(1, duration="soon"), "Invalid duration"),
        (lambda c: c.unshed("r0"), "no rule 'r0'"),
        (lambda c: c.reshed("r0"), "nothing to change"),
        (lambda c: c.reshed("r0", shre=1), "did you mean share"),
    ],
)
def test_a_wrong_rule_says_why_and_changes_nothing(breakers, change, why):
    with pytest.raises(ConfigError, match=why):
        change(breakers.control)
    assert breakers.control.history() == []


def test_there_is_a_limit_to_the_rules(breakers):
    with suppress(ConfigError):
        for _ in range(MOST_RULES + 1):
            breakers.control.shed(0.1)
    assert len(breakers.control.rules()) == MOST_RULES
