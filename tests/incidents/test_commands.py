import json

from cb_core.control_room import cli
from tests.incidents.conftest import SECRET
from tests.incidents.test_incidents import outage


def test_incidents_are_listed_and_shown(breakers, clock, capsys):
    def run(*words, status=0):
        assert cli.main(["incidents", *words], breakers) == status
        return "".join(capsys.readouterr())

    assert run() == "No incidents in this time.\n"
    outage(breakers, clock)
    clock.advance(31)
    (incident,) = breakers.control.incidents()
    row = " ".join(run("pay*").splitlines()[1].split())
    assert row.endswith("3 s recovered 5 7 3 - 5 failures in a row")
    assert run("--id", f" {incident.id.upper()}") == incident.as_text() + "\n"
    assert json.loads(run("--json"))[0]["actions"][0]["actor"] == "ops"
    assert "No incident has the id 'x'" in run("--id=x", status=1)
    assert "Did you mean 'payments'" in run("paymets", status=1)


def test_a_test_notification_fails_if_a_receiver_does(make_registry, webhook, capsys):
    breakers = make_registry(notify=[webhook.notify])
    webhook.statuses = [200, 403]
    assert [cli.main(["test-notification"], breakers) for _ in range(2)] == [0, 1]
    out, err = capsys.readouterr()
    assert out == "URL 1 (json): sent.\nURL 1 (json): it answered with status 403.\n"
    assert "did not reach 1 of 1" in err
    assert SECRET not in out + err
