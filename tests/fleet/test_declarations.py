"""Services that say different things, or nothing, of one breaker's policy."""

import pytest


def deploy(world, service, **options):
    worker = world.start(service=service, **options)
    world.in_turn([worker], 4)
    return worker


@pytest.fixture
def world(make_world):
    world = make_world()
    world.policy = {}
    return world


@pytest.mark.parametrize("other", ["shop", "billing"])
def test_declaring_nothing_replaces_nothing(world, other):
    shop, bare = deploy(world, "shop", failure_threshold=50), deploy(world, other)
    for status in (world.status(), shop.control.status("a"), bare.control.status("a")):
        assert (status.policy.failure_threshold, status.problem) == (50, None)
    assert len(world.in_turn([shop, shop, bare], 12, fails=True)) == 12
    world.run(2)
    assert world.announced == []


def test_a_service_that_declares_nothing_does_not_trip_early_alone(world):
    deploy(world, "shop", failure_threshold=50).exit()
    world.run(3600)
    assert len(world.in_turn([deploy(world, "billing")], 15, fails=True)) == 15
    assert world.announced == []


def test_different_fields_add_up_and_guards_stay_with_their_service(world):
    deploy(world, "shop", failure_threshold=50, max_concurrent=1)
    billing = deploy(world, "billing", window=30)
    policy = world.status().policy
    assert (policy.failure_threshold, policy.window) == (50, 30)
    assert all([billing.call(seconds=1), billing.call(seconds=1)])


def test_a_real_disagreement_shows_in_the_status(world):
    shop = deploy(world, "shop", failure_threshold=50)
    deploy(world, "billing", failure_threshold=8)
    for status in (world.status(), shop.control.status("a")):
        assert "failure_threshold is 8 in billing and 50 in shop" in status.problem
    shop.control.tune("a", failure_threshold=20)
    assert world.status().problem is None


def test_a_deploy_that_drops_an_option_takes_effect_once_its_old_workers_are_gone(world):
    deploy(world, "shop", failure_threshold=50).kill()
    new = deploy(world, "shop")
    world.in_turn([new], 44, gap=30)
    assert new.breaker.status().policy.failure_threshold == "auto"
    for status in (world.status(), new.control.status("a")):
        assert status.policy.failure_threshold == "auto"


def test_an_option_stays_while_a_worker_that_has_it_is_calling(world):
    workers = [deploy(world, "shop", failure_threshold=50), deploy(world, "shop")]
    world.in_turn(workers, 60, gap=25)
    assert world.status().policy.failure_threshold == 50
    world.in_turn(workers[1:], 60, gap=25)
    world.in_turn(workers, 8)
    assert world.status().policy.failure_threshold == 50


def test_a_hotfix_that_drops_a_harmful_option_works_at_once(world):
    old = deploy(world, "shop", slow_call=0.05)
    world.in_turn([old], 30, seconds=0.1)
    assert world.fleet_said()[0] == "open"
    old.kill()
    new = world.start(service="shop")
    world.run(30)
    assert len(world.in_turn([new], 60, seconds=0.1)) == 60
    world.in_turn([new], 24, gap=30)
    assert world.status().policy.slow_call is None


def test_a_guard_alone_does_not_replace_the_same_services_threshold(world):
    deploy(world, "default", failure_threshold=50)
    deploy(world, "default", max_concurrent=10)
    assert world.status().policy.failure_threshold == 50


def test_an_unshared_breaker_gives_others_no_options(world):
    shop = deploy(world, "shop")
    deploy(world, "tool", shared=False, failure_threshold=1)
    assert len(world.in_turn([shop], 4, fails=True)) == 4
    assert world.status().policy.failure_threshold == "auto"


def test_a_retired_services_options_end_after_a_day(world):
    shop = deploy(world, "shop")
    deploy(world, "script", failure_threshold=1).exit()
    world.in_turn([shop], 12, gap=2 * 3600 - 100)
    assert world.status().policy.failure_threshold == 1
    world.in_turn([shop], 2, gap=2 * 3600)
    assert world.status().policy.failure_threshold == "auto"
