"""What reaches PagerDuty, Opsgenie, Slack and a mailbox, through Apprise's own plugins."""

import sys
from contextlib import suppress

import pytest
import requests

from cb_core.control_room import cli
from cb_core.requests import BreakerAdapter
from tests.incidents.services import Splunk, stand_ins
from tests.incidents.test_notify import trip
from tests.support.http import Canned, serve
from tests.support.projects import script

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:apprise")]


@pytest.fixture
def services(monkeypatch):
    monkeypatch.setattr("cb_core.features.incidents.notifier._FINISH_SECONDS", 300)
    with stand_ins() as services:
        yield services


@pytest.fixture
def start(services, make_registry, tmp_path):
    """Start a worker of the fleet. Closing it sends what waits."""
    made = []

    def start(*urls, **options):
        made.append(make_registry(f"sqlite:///{tmp_path}/b.db", notify=urls, **options))
        return made[-1]

    yield start
    for breakers in made:
        breakers.close()


def settle(breakers):
    for _ in range(3):
        breakers.control.statuses()


def fail(breakers, names):
    for name in names:
        breakers.get(name, shared=False)
        trip(breakers, name)
    settle(breakers)


def recover(breakers, clock, names):
    breakers.control.reset(names)
    clock.advance(1)
    for name in names:
        breakers.get(name).call(int)
    settle(breakers)
    clock.advance(40)
    settle(breakers)


def told(slack, channel):
    return [title.split(":")[0] for to, title in slack.bodies if to == channel]


def doctor(breakers, capsys):
    cli.main(["doctor"], breakers)
    return capsys.readouterr().out


@pytest.mark.parametrize("count", [1, 100])
def test_an_outage_arrives_once_and_another_worker_resolves_it(services, start, clock, count):
    pagerduty, opsgenie, slack, smtp = vars(services).values()
    urls = [each.notify for each in vars(services).values()]
    names = [f"{number:03}-{'long' * 20}" for number in range(count)]
    first = start(*urls, dashboard_url="https://shop.example/" + "x" * 1000)
    fail(first, names)
    first.close()
    assert len(pagerduty.open) == len(opsgenie.open) == count
    assert sorted(opsgenie.responders) == ["billing", "ops"]

    second = start(*urls)
    for name in names:
        second.get(name, shared=False)
    fail(second, names)
    recover(second, clock, names)
    second.close()
    assert len(pagerduty.open) == (80 if count == 100 else 0)  # It takes 120 events a minute.
    clock.advance(60)
    pagerduty.allowance = 120
    third = start(*urls)
    settle(third)
    third.close()
    assert pagerduty.open == opsgenie.open == set()
    assert len(pagerduty.bodies) == len(opsgenie.bodies) == count  # The reset paged nobody.
    subject = "Incident" if count == 1 else "100 incidents"
    expected = [f"{subject} started", "Switched by an operator", f"{subject} ended"]
    assert told(slack, "#ops") == told(slack, "#old") == expected
    assert [mail["Subject"].split(":")[0] for _, mail in smtp.received] == expected


@pytest.mark.parametrize("url", ["notify", "bot"])
def test_an_archived_channel_repeats_nothing_and_is_reported(
    services, start, clock, caplog, capsys, url
):
    slack, url = services.slack, getattr(services.slack, url)
    slack.broken["#old"] = 410
    fail(first := start(url), ["payments"])
    first.close()
    (line,) = [line for line in caplog.messages if "URL 1" in line]
    assert "URL 1 (slack): 1 dropped for good" in line
    fail(second := start(url), ["payments"])
    assert "URL 1 (slack): Notifications: 1 dropped for good" in doctor(second, capsys)
    slack.broken.clear()
    recover(second, clock, ["payments"])
    second.close()
    assert told(slack, "#ops") == ["Incident started", "Switched by an operator", "Incident ended"]
    assert told(slack, "#old") == told(slack, "#ops")[1:]
    assert "URL 1" not in doctor(start(url), capsys)


@pytest.mark.parametrize("url", ["notify", "bot"])
def test_a_failing_channel_delays_no_other_and_catches_up_in_order(services, start, clock, url):
    slack, url = services.slack, getattr(services.slack, url)
    slack.broken["#old"] = 500
    fail(first := start(url), ["payments"])
    first.close()
    fail(second := start(url), ["payments"])
    recover(second, clock, ["payments"])
    second.close()
    clock.advance(10)
    settle(third := start(url))
    third.close()
    expected = ["Incident started", "Switched by an operator", "Incident ended"]
    assert (told(slack, "#ops"), told(slack, "#old")) == (expected, [])
    slack.broken.clear()
    clock.advance(300)
    settle(fourth := start(url))
    fourth.close()
    assert told(slack, "#ops") == told(slack, "#old") == expected


def test_an_unknown_address_and_a_wrong_key_are_dropped(services, start, caplog):
    breakers = start(f"{services.smtp.notify},nobody@shop.example", "opsgenie://wrong")
    fail(breakers, ["payments", "search"])
    breakers.close()
    assert [to for to, _ in services.smtp.received] == [["ops@shop.example"]]
    assert sorted(line for line in caplog.messages if "URL" in line) == [
        "Notifications to URL 1 (mailto): 1 dropped for good, since it answered with code 550.",
        "Notifications to URL 2 (opsgenie): 2 dropped for good, since it answered with status 401.",
    ]


def test_an_alert_stays_open_while_no_call_succeeds(services, start, clock):
    pager = services.pagerduty
    fail(first := start(pager.notify), ["payments"])
    clock.advance(400)
    settle(first)
    assert first.control.incidents()[0].outcome == "no_calls"
    first.close()
    assert len(pager.open) == 1
    settle(second := start(pager.notify))
    clock.advance(1)
    second.get("payments").call(int)
    settle(second)
    second.close()
    assert (pager.open, len(pager.bodies)) == (set(), 1)


def test_jira_and_splunk_are_pagers_too(services, start, clock, monkeypatch):
    from apprise.plugins.jira import JIRA_API_LOOKUP
    from apprise.plugins.splunk import NotifySplunk

    with serve(handler=Splunk) as splunk:
        jira, splunk.open, names = services.opsgenie, set(), ["payments", "search"]
        monkeypatch.setitem(JIRA_API_LOOKUP, "us", f"{jira.url}/v2/alerts")
        monkeypatch.setattr(NotifySplunk, "notify_url", splunk.url)
        urls = ("jira://key", "splunk://routing@key")
        fail(first := start(*urls), names)
        first.close()
        assert len(jira.open) == len(splunk.open) == 2
        fail(second := start(*urls), names)
        recover(second, clock, names)
        second.close()
        assert jira.open == splunk.open == set()


def test_a_test_message_leaves_no_alert_open(services, start):
    pagers = (services.pagerduty, services.opsgenie)
    results = start(*(each.notify for each in pagers)).control.send_test_notification()
    assert not any(results.values())
    assert [(len(each.bodies), each.open) for each in pagers] == [(1, set())] * 2


def call_dead_hosts(breakers, count, **options):
    with requests.Session() as session:
        session.mount("http://", BreakerAdapter(breakers, inner=Canned(), shared=False, **options))
        for number in [*range(count)] * 5:
            with suppress(requests.ConnectionError):
                session.get(f"http://down{number}.example")


def test_a_named_breaker_is_told_before_a_hundred_hosts(services, start):
    breakers = start(services.pagerduty.notify, services.slack.notify)
    call_dead_hosts(breakers, 100)
    fail(breakers, ["payments"])
    breakers.close()
    assert services.pagerduty.bodies[0].startswith("Incident started: payments")
    assert services.slack.bodies[0][1].startswith("101 incidents started: payments, down")


@pytest.mark.parametrize(
    ("options", "settings", "alerts"),
    [
        ({"group": "webhooks"}, {}, 0),
        ({"group": "webhooks", "alert": "on"}, {}, 1),
        ({"group": "webhooks"}, {"webhooks/*": {"alert": True}}, 1),
        ({"group": "webhooks", "name": "all"}, {}, 1),
        ({"alert": False}, {}, 0),
    ],
)
def test_the_policy_decides_who_is_told(services, start, options, settings, alerts):
    breakers = start(services.pagerduty.notify, services.slack.notify, breakers=settings)
    call_dead_hosts(breakers, 1, **options)
    settle(breakers)
    assert len(breakers.control.incidents()) == 1
    breakers.close()
    assert len(services.pagerduty.open) == len(told(services.slack, "#ops")) == alerts


def test_setting_up_imports_no_client_so_gevent_can_patch_later(tmp_path):
    source = """
        import sys
        import cb_core
        cb_core.Registry(notify="json://127.0.0.1/unused")
        print(sorted({"apprise", "requests", "urllib3", "ssl"} & set(sys.modules)))
        from gevent import monkey
        monkey.patch_all()
        import urllib3
        urllib3.util.create_urllib3_context()
    """
    done = script(source, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_doctor_finds_a_wrong_url_that_setting_up_could_not_judge(start, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "requests")
        breakers = start("nosuch://127.0.0.1")
    assert "Apprise cannot use URL number 1" in doctor(breakers, capsys)
