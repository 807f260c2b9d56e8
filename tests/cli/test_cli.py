import ast
import json
import threading
from types import SimpleNamespace

import pytest

from cb_core.control_room import cli
from tests.support.calls import eventually, fail
from tests.support.statuses import show_as_limited


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/breakers.db"


@pytest.fixture
def run(url, capsys, make_registry):
    worker = make_registry(url, clock=None)
    fail(worker.get("payments", reset_timeout="1h"), 5)
    worker.get("search")
    worker.close()

    def run(*words, status=0):
        assert cli.main(words, make_registry(url, clock=None)) == status
        return capsys.readouterr()

    return run


def test_list_puts_the_worst_first(run):
    _, first, second = (line.split() for line in run("list").out.splitlines())
    assert (first[:3], second[:3]) == (["payments", "open", "auto"], ["search", "closed", "auto"])
    assert "Down" in first


@pytest.mark.parametrize(
    ("command", "mode"),
    [("force-open", "forced_open"), ("force-close", "forced_closed"), ("shadow", "shadow")],
)
def test_switches(run, command, mode):
    assert run(command, "SEARCH", "--duration", "15m", "--reason", "drill").out.endswith(
        "search.\n"
    )
    shown = json.loads(run("show", "search", "--json").out)
    assert (shown["mode"], shown["mode_reason"]) == (mode, "drill")
    assert "command line" in shown["mode_actor"]
    assert "for another 15 min: drill" in run("show", "search").out
    assert json.loads(run("release", "*", "--json").out)["names"] == ["payments", "search"]
    assert {status["mode"] for status in json.loads(run("list", "--json").out)} == {"auto"}


def test_reset_tune_untune_and_history(run):
    run("reset", "pay*")
    run("tune", "payments", "Failure-Rate=25%", "window=2m")
    run("untune", "payments", "window")
    page = " ".join(run("show", "payments").out.split())
    assert "state closed" in page
    assert "failure_rate 25% tuned; declared 50%" in page
    assert "window 1m failure_budget" in page
    assert "failure_rate=25%, window=2m" in run("history", "payments").out
    actions = [entry["action"] for entry in json.loads(run("history", "p*", "--json").out)]
    assert actions == ["untune", "tune", "reset", "open"]
    assert len(json.loads(run("history", "--limit", "2", "--operators", "--json").out)) == 2


def test_a_likely_typo_is_pointed_out_and_can_be_removed(run):
    assert "Did you mean 'payments'?" in run("force-open", "payment").err
    run("remove", "payment")
    assert len(json.loads(run("list", "--json").out)) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tune", "search", "window=5", "windw=5"], "Unknown option windw=5; did you mean window?"),
        (["tune", "search", "window=5", "failure_rate=50"], "write 50% or 0.5"),
        (["tune", "search", "reason=5"], "Unknown option reason"),
        (["tune", "search", "window"], "Expected FIELD=VALUE"),
        (["force-open", "search", "--duration", "soon"], "Invalid duration=soon"),
        (["force-open", "search", "--duration", ""], "Invalid duration=''"),
        (["release", "search", "x*"], "No breaker matches 'x*'"),
        (["release", "serch"], "Did you mean 'search'?"),
        (["show", "serch"], "Did you mean 'search'?"),
    ],
)
def test_bad_input_is_an_error_and_changes_nothing(run, words, message):
    assert message in run(*words, status=1).err
    assert run("history", "--operators").out == "No history.\n"


def test_the_store_may_come_before_or_after_the_command(run, url, capsys):
    assert cli.main(["--store", url, "force-open", "a"]) == 0
    assert cli.main(["list", "--store", url]) == 0
    assert "forced_open" in capsys.readouterr().out


def test_a_command_leaves_no_thread_behind(run, url):
    before = set(threading.enumerate())
    assert cli.main(["--store", url, "force-open", "a"]) == 0
    eventually(lambda: set(threading.enumerate()) <= before)


def test_a_store_that_cannot_be_used_is_an_error(tmp_path, capsys):
    (tmp_path / "b.db").mkdir()
    assert cli.main(["--store", f"sqlite:///{tmp_path}/b.db", "force-open", "a"]) == 1
    output = capsys.readouterr()
    assert (output.out, "unable to open database file" in output.err) == ("", True)


def test_a_mistyped_path_makes_no_new_store(tmp_path, capsys):
    assert cli.main(["--store", f"sqlite:///{tmp_path}/typo.db", "force-open", "a"]) == 1
    assert f"no file for the SQLite store {tmp_path}/typo.db" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_reset_says_that_it_is_no_release(run):
    run("force-open", "search")
    assert "forced open stays so until released" in run("reset", "search").out
    assert "forced_open" in run("list", "search").out


def test_a_memory_store_warns_that_it_reaches_nobody(capsys):
    cli.main(["--store", "memory://", "force-open", "a"])
    assert "reaches no other process" in capsys.readouterr().err


def test_a_rule_is_previewed_made_changed_and_ended(run):
    terms = ["--breakers", "pay*", "--breakers", "nope", "--priorities", "LOW normal"]
    assert "It would refuse about" in run("shed", "40%", *terms, "--preview").out
    assert run("rules").out == "No rule is shedding load.\n"
    made = run("shed", "40%", *terms, "--duration", "15m", "--reason", "slow", "--json")
    assert "No breaker matches 'nope'" in made.err
    id = json.loads(made.out)["id"]
    run("reshed", id, "--share", "0.6", "--slower-than", "1s")
    listed = " ".join(run("list").out.split())
    assert f"{id} 60% of low and normal calls to pay*, nope slower than 1s by" in listed
    assert "for another 15 min: slow" in listed
    assert run("unshed", id).out.startswith("No longer shedding")
    assert "has ended" in run("unshed", id, status=1).err
    assert f"rule {id}: 40% of" in run("history", "payments").out


def test_the_report_and_the_failures(run):
    assert "payments 5 0% 0% 99.95% none;" in " ".join(run("report", "--period", "1h").out.split())
    assert json.loads(run("report", "pay*", "--json").out)[0]["incidents"] == 1
    assert run("report", "--csv").out.splitlines()[1].startswith("payments,")
    assert "payments 5 Down tests.support.calls:" in " ".join(run("failures").out.split())
    assert run("failures", "search").out == "No failures.\n"
    for command in ("report", "failures"):
        assert "Did you mean 'search'?" in run(command, "serch", status=1).err


@pytest.mark.parametrize("name", ["[red]x[/]", "[/oops]", ":smile:"])
def test_text_is_not_markup_in_the_terminal(run, name, monkeypatch):
    run("force-open", name, "--reason", f"{name} \x1b[2J")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "200")
    for command in (["list"], ["show", name], ["history"], ["report"]):
        printed = run(*command).out
        assert (name in printed, "\x1b[2J" in printed) == (True, False)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@x", "a;=1"])
def test_a_name_is_no_formula_in_a_spreadsheet(run, name):
    run("force-open", "--", name)
    line = run("report", "--csv", "--", name).out.splitlines()[1]
    assert line.partition(",")[0] == (f"'{name}" if ";" not in name else "a;'=1")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_list_watch_shows_changes_until_ctrl_c(run, url, make_registry, monkeypatch, is_terminal):
    def interrupt():
        raise KeyboardInterrupt

    steps = [lambda: make_registry(url, clock=None).control.force_open("search"), interrupt]
    monkeypatch.setattr(
        "cb_core.control_room.cli.commands.time", SimpleNamespace(sleep=lambda _: steps.pop(0)())
    )
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("TERM", "xterm")
    first, _, second = run("list", "--watch").out.partition("LAST ERROR")[2].partition("LAST ERROR")
    assert ("forced_open" in first, "forced_open" in second) == (False, True)


@pytest.mark.parametrize("columns", ["80", "130"])
def test_a_narrow_terminal_splits_no_word_or_number(run, monkeypatch, columns):
    run("force-open", name := "webhooks/hooks.eu-west-1.customer.example:8443")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", columns)
    for command, whole in [("list", "forced_open"), ("report", "99.95%")]:
        printed = run(command).out
        assert (name in printed, whole in printed, printed.count("\n") < 25) == (True, True, True)


def test_a_rule_that_still_sheds_is_pointed_out(run):
    first, second = (json.loads(run("shed", "1", "--json").out)["id"] for _ in range(2))
    assert second in run("unshed", first).err
    assert second in run("force-close", "search").err
    assert second in run("show", "search").out
    assert second in run("unshed", "all", status=1).err


def test_each_change_says_what_it_changed(run):
    for words, said in [
        ("force-open search --duration 15m", "was automatic, now forced open for 15 min"),
        ("force-open search", "still forced open until released"),
        ("release search", "was forced open, now automatic"),
        ("release payments", "still automatic; the circuit is open"),
        ("reset payments", "the circuit was open, now closed"),
        ("tune search window=2m backoff=2", "backoff is still 2; window was 1m, now 2m"),
        ("tune search window=120", "its policy is as it was"),
        ("untune search window", "window was 2m, now 1m"),
        ("tune new failure_rate=25%", "failure_rate was 50%, now 25%"),
        ("remove new", "no longer listed"),
    ]:
        assert run(*words.split()).out.splitlines()[0] == f"{words.split()[1]}: {said}."


def test_a_command_that_succeeds_with_a_mistyped_name_still_points_it_out(breakers, capsys):
    breakers.get("search")
    breakers.supervise("broker", start=object, on={})
    for command, typed, meant in [
        ("history", "serch", "search"),
        ("components", "brokr", "broker"),
    ]:
        assert cli.main([command, typed, "--json"], breakers) == 0
        printed = capsys.readouterr()
        assert (printed.out, f"Did you mean {meant!r}?" in printed.err) == ("[]\n", True)
        assert cli.main([command, meant], breakers) == 0
        assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("typed", "meant"), [("force_open", "force-open"), ("LIST", "list")])
def test_a_mistyped_command_gets_the_nearest(breakers, capsys, typed, meant):
    with pytest.raises(SystemExit) as caught:
        cli.main([typed, "search"], breakers)
    assert (caught.value.code, f"Did you mean {meant!r}?" in capsys.readouterr().err) == (2, True)


def test_list_and_show_say_how_much_is_let_through(run, monkeypatch):
    assert "Letting" not in run("list").out + run("show", "*").out
    show_as_limited(monkeypatch, "search", 0.4, "calls are slow")
    assert "search: Letting 40% through: calls are slow." in run("list").out
    assert "closed. Letting 40% through: calls are slow." in run("show", "search").out
    run("shadow", "search")
    assert "Would let 40% through" in run("show", "search").out


def test_exported_tuning_gives_the_same_policies_as_settings(run, url, make_registry):
    assert tuple(run("export")) == ("{}\n", "Nothing is tuned.\n")
    name = 'caf\xe9 "\U0001f375"'
    run("tune", name, "shadow=on", "failure_rate=off", "failure_statuses=429,5xx", "backoff=1.5")
    run("tune", "search", "window=90s", "minimum_calls=7", "jitter=12.5%", "slow_call=250ms")
    run("force-open", "payments")
    printed = run("export").out
    settings = ast.literal_eval(printed)
    assert settings == json.loads(printed) and [*settings] == [name, "search"]
    tuned, deployed = make_registry(url, clock=None), make_registry(breakers=settings)
    for each in settings:
        assert deployed.control.status(each).policy == tuned.control.status(each).policy
    assert [*json.loads(run("export", "s*", "--json").out)] == ["search"]
    for command in ("export", "suggest"):
        assert "Did you mean 'search'?" in run(command, "serch", status=1).err
    assert "Too little history" in run("suggest", "search").out


def test_a_long_replay_shows_its_progress_apart_from_its_json(breakers, mail, capsys):
    mail.park(*"abcdefghijkl")
    assert cli.main(["replay", "--rate", "1", "--json"], breakers) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["delivered"] == 12
    assert [line for line in printed.err.splitlines() if "Warning" not in line] == [
        "Tried 5 of 12 parked calls; about 7 s to go.",
        "Tried 10 of 12 parked calls; about 2 s to go.",
    ]
