"""One suite for every store."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cb_core.stores.base import JournalEntry, Page, Record, Report, Revision, StoreBusyError


@pytest.fixture
def store(connect):
    return connect()


def entry(id, name="a", at=100.0, audit=False):
    return JournalEntry(id, name, at, audit, "{}")


def ids(store, name=None, limit=100, audit_only=False):
    return [found.id for found in store.journal(name, limit, audit_only)]


def test_a_new_store_is_empty_and_tells_the_time(store):
    changes = store.changes(Revision())
    assert (list(changes.records), list(store.reports(0)), ids(store)) == ([], [], [])
    assert changes.now == pytest.approx(time.time(), abs=600)


def test_changes_since_a_revision(store, connect):
    first = store.write([Record("k", "a", "1"), Record("k", "b", "1")], []).counter
    seen = store.changes(Revision())
    assert sorted(seen.records) == [Record("k", name, "1", first) for name in "ab"]
    assert not store.changes(seen.revision).records
    second = store.write([Record("k", "a", None, first)], []).counter
    assert list(connect().changes(seen.revision).records) == [Record("k", "a", None, second)]


def test_select_gives_whole_kinds_and_single_records(store):
    keys = [("k", "a"), ("k", "b"), ("kind", "a"), ("kind", "b"), ("other", "a")]
    revision = store.write([Record(*key, "1") for key in keys], [])
    found = store.select(["k"], [("kind", "b"), ("kind", "absent")])
    assert sorted(record[:2] for record in found.records) == [*keys[:2], ("kind", "b")]
    assert (found.revision, found.now) == (revision, pytest.approx(time.time(), abs=600))
    assert not store.select([], []).records


def test_another_marks_or_an_older_copy_gets_everything(store):
    store.write([Record("k", "a", "1")], [])
    now = store.changes(Revision()).revision
    for since in (now._replace(marks="other"), now._replace(counter=now.counter + 5)):
        changes = store.changes(since)
        assert (len(changes.records), changes.revision.follows(since)) == (1, False)


def test_only_an_audited_write_marks_the_marks_and_no_version_comes_twice(store):
    first = store.write([Record("k", "a", "1")], [])
    second = store.write([], [entry("1")])
    third = store.write([], [entry("2", audit=True)])
    assert first.marks == second.marks != third.marks
    assert third == store.changes(first).revision
    assert third.follows(first)
    assert not second._replace(counter=third.counter + 1).follows(third)
    assert first.counter / 1000 == pytest.approx(time.time(), abs=600)


def test_a_write_from_a_stale_version_does_nothing_at_all(store):
    version = store.write([Record("k", "a", "1")], []).counter
    assert store.write([Record("k", "b", "2"), Record("k", "a", "2")], [entry("x")]) is None
    assert list(store.changes(Revision()).records) == [Record("k", "a", "1", version)]
    assert ids(store) == []


def test_no_update_is_lost_among_writers(connect):
    def increment(store):
        done = 0
        while done < 15:
            with suppress(StoreBusyError):
                (old,) = store.changes(Revision()).records or [Record("k", "n", "0")]
                done += store.write([old._replace(data=str(int(old.data) + 1))], []) is not None

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, [connect() for _ in range(4)]))
    assert connect().changes(Revision()).records[0].data == "60"


def test_names_are_exact_text(store):
    names = ["pay", "páy", "🔥", "🔑", "'; drop table x; -- %s", "é" * 200]
    store.write([Record("k", name, name) for name in names], [])
    store.publish(
        [Report(n, "w", n, 9.0) for n in names], [entry(str(len(n)), n) for n in names[1:2]]
    )
    assert sorted(record.data for record in store.changes(Revision()).records) == sorted(names)
    assert sorted(report.name for report in store.reports(0)) == sorted(names)
    assert [report.name for report in store.reports(0, ["páy"])] == ["páy"]
    assert (ids(store, "pay"), ids(store, "páy")) == ([], ["3"])


def test_reports_are_overwritten_withdrawn_and_expire(store):
    store.publish([Report(name, w, "old", 10.0) for name in "ab" for w in "12"], [])
    store.publish([Report("a", "1", "new", 1_800_000_000.25)], [])
    store.withdraw("2", ["a", "never published"])
    assert sorted(report[:2] for report in store.reports(5)) == [("a", "1"), ("b", "1"), ("b", "2")]
    assert list(store.reports(10)) == [("a", "1", "new", 1_800_000_000.25)]


def test_the_journal_is_newest_first_and_a_repeat_adds_nothing(store):
    store.publish([], [entry("1"), entry("2", "b")])
    store.write([], [entry("3", audit=True)])
    store.publish([], [entry("1"), entry("4")])
    assert ids(store) == ["4", "3", "2", "1"]
    assert (ids(store, "a", 2), ids(store, audit_only=True)) == (["4", "3"], ["3"])


def test_pruning_keeps_the_audit(store):
    store.publish(
        [Report("a", "dead", "", 5.0), Report("a", "live", "", 50.0)],
        [entry("audit", at=1, audit=True), *map(entry, "123"), entry("old", at=1)],
    )
    store.prune(now=10, before=50, keep=10)
    assert ids(store) == ["3", "2", "1", "audit"]
    store.prune(now=10, before=50, keep=2)
    assert ids(store) == ["3", "2", "audit"]
    assert [report.worker for report in store.reports(0)] == ["live"]


def test_pruning_deletes_expired_records(store):
    store.write([Record("k", name, "1", 0, end) for name, end in [("a", 5.0), ("b", 50.5)]], [])
    store.write([Record("k", "c", "1")], [])
    store.prune(now=10, before=0, keep=10)
    left = store.changes(Revision()).records
    assert sorted((record.name, record.expires) for record in left) == [("b", 50.5), ("c", None)]


def test_reports_are_found_by_name(store):
    store.publish([Report(name, w, "", 10.0) for name in ["a", "ab", "a b", "c"] for w in "12"], [])
    assert sorted(r.name + r.worker for r in store.reports(5, ["a", "c", "d"])) == [
        *("a1", "a2", "c1", "c2")
    ]
    assert (list(store.reports(5, [])), list(store.reports(10, ["a"]))) == ([], [])


def test_pages_are_found_by_partition_and_name(store, connect):
    later = time.time() + 1000
    pages = [
        Page(partition, name, f"{partition}\n{name}", later)
        for partition in "xy"
        for name in ("pay", "páy")
    ]
    assert not store.pages(["x"])
    assert store.write_pages(pages)
    assert sorted(connect().pages(["x", "y", "z"])) == pages
    assert sorted(store.pages(["x", "y"], ["páy", "none"])) == pages[1::2]
    assert (len(store.pages(["x", "y"], limit=3)), list(store.pages(["x"], []))) == (3, [])
    store.write_pages([Page("x", "pay", None), pages[1]._replace(data="new")])
    assert list(store.pages(["x"])) == [Page("x", "páy", "new", later)]


def test_of_writers_that_expect_the_same_page_one_wins(connect):
    def write(number, expected):
        pages = [Page("x", name, str(number), time.time() + 1000) for name in ("head", f"{number}")]
        while True:
            with suppress(StoreBusyError):
                return connect().write_pages(pages, expected)

    store, expected = connect(), Page("x", "head", None)
    for turn in (1, 2):
        with ThreadPoolExecutor(4) as writers:
            won = list(writers.map(write, range(10 * turn, 10 * turn + 4), [expected] * 4))
        assert (won.count(True), len(store.pages(["x"]))) == (1, 1 + turn)
        (expected,) = store.pages(["x"], ["head"])


def test_expired_pages_are_pruned(store):
    now = time.time()
    store.write_pages([Page("x", "old", "1", now + 100), Page("x", "new", "1", now + 1000)])
    store.prune_pages(now + 500, ["x"])
    assert [page.name for page in store.pages(["x"])] == ["new"]
