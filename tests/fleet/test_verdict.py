"""When the fleet's circuit opens, and when it must not."""

import pytest

from cb_core.fleet.records import CIRCUIT

NO_RULES = {"failure_threshold": None, "failure_rate": None}


def own_openings(world):
    return [event for _, event in world.announced if not event.fleet and event.new == "open"]


@pytest.mark.parametrize(
    ("policy", "traffic", "reason"),
    [
        ({"failure_threshold": "auto"}, {"fails": True}, "failures in a row"),
        ({"failure_threshold": 10}, {"fails": True}, "failures in a row"),
        ({"failure_rate": 0.5}, {"fails": lambda n, _: n % 5 > 0}, "calls failed in 1m"),
        ({"failure_budget": 6}, {"fails": lambda n, _: n % 3 == 0}, "budget of 6 failures"),
        ({"slow_call": 0.1}, {"seconds": 0.2}, "took over 0.1s"),
    ],
    ids=["auto", "run", "rate", "budget", "slow"],
)
def test_each_rule_opens_on_evidence_that_no_worker_has_alone(make_world, policy, traffic, reason):
    world = make_world(**NO_RULES | policy, reset_timeout="1h")
    workers = world.start_many(8)
    world.in_turn(workers, 56, **traffic)
    assert (world.fleet_said(), own_openings(world)) == (["open"], [])
    assert reason in world.status().reason
    assert world.in_turn(workers, 8) == []


def test_a_success_anywhere_ends_the_run(make_world):
    world = make_world(failure_threshold=5, failure_rate=None)
    *failing, healthy = world.start_many(8)
    for _ in range(4):
        world.in_turn(failing, 4, fails=True, gap=0.05)
        world.in_turn([healthy], 1, gap=0.05)
        failing = [*failing[4:], *failing[:4]]
    world.run(3)
    assert world.fleet_said() == []


def test_a_success_that_was_not_yet_reported_is_asked_for(make_world):
    world = make_world(failure_threshold=5, failure_rate=None)
    *failing, healthy = world.start_many(8)
    for process in failing:
        process.call(fails=True)
    world.run(0.001)
    healthy.call()
    world.run(10)
    assert world.fleet_said() == []


@pytest.mark.parametrize("policy", [{}, {"failure_threshold": 5}, {"failure_budget": 3}])
@pytest.mark.parametrize("hosts", [1, 2], ids=["worker", "host"])
def test_one_sick_worker_or_host_stops_only_itself(make_world, policy, hosts):
    world = make_world(**policy)
    workers = world.start_many(8, hosts)
    sick = [w for w in workers if w.host == "web1"] if hosts > 1 else workers[:1]
    healthy = [w for w in workers if w not in sick]
    # It makes most of the calls, as a worker that fails fast does behind a load balancer.
    through = world.in_turn(sick * 9 + healthy, 1600, gap=0.01, fails=lambda _, w: w in sick)
    assert world.fleet_said() == []
    assert len({through.count(w) for w in healthy}) == 1
    assert {w.state for w in healthy} == {"closed"}
    assert "closed" not in {w.state for w in sick}


def test_a_worker_with_nobody_beside_it_opens_the_fleet(world):
    world.in_turn([world.start()], 5, fails=True)
    world.run(1)
    assert world.fleet_said() == ["open"]


def test_runs_of_a_cron_job_pool_their_failures(make_world):
    world, through = make_world(reset_timeout="1h"), 0
    for _ in range(8):
        job = world.start()
        through += bool(job.call(fails=True))
        job.exit()
        world.run(30)
    assert (through, world.fleet_said()) == (5, ["open"])


def test_failures_further_apart_than_the_window_are_no_run(world):
    for _ in range(8):
        job = world.start()
        assert job.call(fails=True)
        job.exit()
        world.run(61)
    assert world.fleet_said() == []


def test_a_dead_workers_report_does_not_keep_it_closed(world):
    survivor, dead = world.start_many(2)
    dead.kill()
    world.run(10)
    world.in_turn([survivor], 5, fails=True)
    world.run(2)
    assert world.fleet_said() == ["open"]


def test_a_coordinator_that_dies_is_replaced(world, workers):
    world.in_turn(workers, 16, fails=True, gap=0)

    def asking():
        return [w for w in workers if w.worker.sync.work.coordinator.is_polling]

    assert world.run(1, until=asking)
    asking()[0].kill()
    world.in_turn(world.live, 12, fails=True)
    assert world.fleet_said() == ["open"]


def test_it_opens_though_every_coordinator_is_late(world, workers):
    world.in_turn(workers, 16, fails=True, gap=0)
    while world.now < 20 and not world.fleet_said():
        for worker in workers:
            if (
                worker.worker.sync.work.coordinator.is_polling
                and worker.held_until < world.now - 0.1
            ):
                worker.hold(2)
        world.run(0.05)
    assert world.fleet_said() == ["open"]


def test_it_opens_though_every_turn_is_lost_while_its_reports_are_read(world, workers):
    rival, read = world.start().worker.view, world.store.reports

    def read_slowly(now, names):
        rival.pull()
        fleet = rival.circuit("a")
        assert rival.write(
            {(CIRCUIT, "a"): fleet._replace(coordinator="rival", timestamp=fleet.timestamp + 1)}
        )
        return read(now, names)

    world.store.reports = read_slowly
    world.in_turn(workers, 16, fails=True, gap=0)
    world.run(3)
    assert world.fleet_said() == ["open"]


def test_with_shared_off_each_worker_decides_alone_and_still_obeys(make_world):
    world = make_world(shared=False, reset_timeout="1h")
    workers = world.start_many(4)
    assert len(world.in_turn(workers, 40, fails=True)) == 4 * 5
    assert (world.fleet_said(), len(own_openings(world))) == ([], 4)
    workers[0].control.force_close("a")
    world.run(1)
    assert len(world.in_turn(workers, 4)) == 4


def test_failures_under_a_forced_close_are_no_evidence(world, workers):
    workers[0].control.force_close("a")
    world.run(1)
    assert len(world.in_turn(workers, 40, fails=True)) == 40
    workers[0].control.release("a")
    world.run(3)
    assert world.fleet_said() == []


def test_in_shadow_mode_the_fleet_opens_and_refuses_nothing(world, workers):
    workers[0].control.shadow("a")
    world.run(1)
    assert len(world.in_turn(workers, 16, fails=True)) == 16
    assert [(event.new, event.shadow) for _, event in world.announced] == [("open", True)]


def test_the_latest_declaration_governs(world):
    old = [world.start(failure_threshold=50) for _ in range(4)]
    world.in_turn(old, 4)
    world.in_turn([world.start(failure_threshold=2)], 1)
    world.in_turn(old, 4, fails=True)
    world.run(2)
    assert world.fleet_said() == ["open"]


def test_a_forked_child_does_not_report_its_parents_failures_again(world, monkeypatch):
    parent = world.start()
    world.in_turn([parent], 3, fails=True)
    monkeypatch.setattr("os.getpid", lambda: 1)
    assert parent.worker.states["a"].report().tally.run == 0


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_worker_that_has_gone_quiet_does_not_keep_it_closed(world, hosts):
    failing, _quiet = world.start_many(2, hosts)
    world.in_turn([failing], 75, gap=0.2, fails=True)
    assert world.fleet_said()[:1] == ["open"]


@pytest.mark.parametrize("every", [5, 20, 50])
def test_a_healthy_worker_that_calls_seldom_still_outvotes_a_sick_one(world, every):
    sick, healthy = world.start_many(2)
    world.in_turn([healthy], 3, gap=every)
    for _ in range(6):
        assert healthy.call()
        world.in_turn([sick], every, gap=1, fails=True)
    assert world.fleet_said() == []


@pytest.mark.parametrize("seed", range(10))
def test_nor_does_one_that_calls_at_random_moments_get_taken_for_quiet(world, seed):
    sick, healthy = world.start_many(2, hosts=2)
    world.draw.seed(seed)
    for n in range(20):
        assert healthy.call()
        seconds = round(world.draw.expovariate(1 / 10))
        world.in_turn([sick], min(seconds, 40), gap=1, fails=n >= 10)
    assert world.fleet_said() == []
