import sqlite3
from contextlib import closing

import pytest

from cb_core import StoreError
from cb_core.stores.base import StoreBusyError
from cb_core.stores.sqlite import SQLiteStore
from tests.support.calls import fail, rejection


@pytest.fixture
def path(tmp_path):
    return tmp_path / "breakers.db"


@pytest.fixture
def start(make_registry, path):
    return lambda: make_registry(f" SQLite:///{path}")


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def test_a_relative_path_is_fixed_when_the_registry_is_made(make_registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    breakers = make_registry("sqlite:///here.db")
    monkeypatch.chdir(tmp_path.parent)
    breakers.control.shadow("a")
    assert (tmp_path / "here.db").exists()


def test_a_file_that_is_no_database_fails_no_call_and_is_left_alone(start, path, caplog):
    path.write_text("not a database " * 100)
    breaker = start().get("a")
    fail(breaker, 5)
    rejection(breaker)
    assert "file is not a database" in caplog.text
    assert path.read_text() == "not a database " * 100


def test_a_try_that_met_a_lock_holds_none_while_its_error_lives(path):
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreBusyError) as kept:
            SQLiteStore(path).reports(0)  # It reads, and then cannot make its tables.
        other.execute("ROLLBACK")
    assert SQLiteStore(path).reports(0) == []
    assert kept.value.__traceback__


def test_a_deleted_file_is_made_again_with_its_settings(start, path, clock):
    breakers = start()
    breakers.control.force_open("a")
    breakers.close()
    path.unlink()
    clock.advance(1)
    rejection(breakers.get("a"))
    breakers.close()
    assert start().control.status("a").mode == "forced_open"


def test_a_newer_format_is_left_untouched(start, path):
    first = start()
    first.control.shadow("a")
    first.close()
    execute(path, "UPDATE breakerboard_head SET format = 2")
    before, breakers = path.read_bytes(), start()
    fail(breakers.get("b"))
    with pytest.raises(StoreError, match="upgrade breakerboard"):
        breakers.control.force_open("a")
    breakers.close()
    assert path.read_bytes() == before


@pytest.mark.parametrize("damage", ["data = x'ff00'", "data = CAST(x'ff' AS TEXT)", "name = x'ff'"])
def test_bytes_that_are_no_text_damage_only_their_record(start, path, damage, caplog):
    first = start()
    first.control.force_open(["a", "b"])
    first.close()
    execute(path, f"UPDATE breakerboard_record SET {damage} WHERE name = 'a'")
    breakers = start()
    rejection(breakers.get("b"))
    assert breakers.control.statuses()[0].name == "b"
    assert "is damaged" in caplog.text


def test_under_kubernetes_one_warning_says_how_far_it_reaches(start, monkeypatch, caplog):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set in every pod")
    breakers = start()
    breakers.control.force_open("a")
    breakers.control.statuses()
    assert caplog.text.count("shared only inside one pod") == 1
