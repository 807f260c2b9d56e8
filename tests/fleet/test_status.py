"""What an operator is told of a fleet."""

from cb_core.control_room import cli


def printed(process, capsys, *words):
    assert cli.main(words, process.registry) == 0
    return "".join(capsys.readouterr())


def test_the_sick_host_is_named(world, workers, capsys):
    world.in_turn(workers, 48, gap=0.05, fails=lambda _, worker: worker.host == "web2")
    world.run(1)
    status = world.status()
    assert status.state == "closed"
    assert [w.host for w in status.workers if w.disagrees] == ["web2"] * 4
    assert "closed; open in 4 of 8 workers, on web2" in printed(workers[0], capsys, "list")
    assert printed(workers[0], capsys, "show", "a").count("disagrees with the fleet") == 4


def test_workers_that_follow_the_fleet_do_not_disagree(world, tripped):
    for _ in range(20):
        assert not any(worker.disagrees for worker in world.status().workers)
        world.in_turn(tripped, 2)
    assert world.status().state == "closed"


def test_the_history_tells_the_fleet_from_a_worker(world, workers, capsys):
    world.in_turn(workers[:1], 5, fails=True)
    world.in_turn(workers[1:], 14)
    world.in_turn(workers[1:], 16, fails=True)
    fleets, own = printed(workers[1], capsys, "history").splitlines()[1:]
    assert "the fleet" in fleets
    assert "worker web1:" in own
