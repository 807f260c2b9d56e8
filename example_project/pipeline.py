"""Files in a folder become rows in a database: python -m example_project.pipeline

ledger        What became of each file. It is the root, so it outlives the failures below.
  watcher     The folder that `inbox` points to. Its restart rebuilds its children.
    parser    Resumes after a bad file. Escalates when a file has gone.
    writer    Restarts when its connection breaks.
"""

import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from cb_core import ESCALATE, RESTART, RESUME, Registry


class Ledger(dict[str, str]):
    def __init__(self) -> None:
        print("start: ledger")


class Watcher:
    def __init__(self, inbox: Path) -> None:
        print("start: watcher")
        self.folder = inbox.resolve()

    def names(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir())


class Parser:
    def __init__(self, watcher: Watcher) -> None:
        print("start: parser")
        self.folder = watcher.folder

    def cents(self, name: str) -> int:
        return int((self.folder / name).read_text())


def connect(database: Path) -> sqlite3.Connection:
    print("start: writer")
    connection = sqlite3.connect(database, isolation_level=None)
    connection.execute("CREATE TABLE IF NOT EXISTS orders (name, cents)")
    return connection


class Pipeline:
    def __init__(self, breakers: Registry, inbox: Path, database: Path) -> None:
        # What each failure means is said here, and nowhere in `take`.
        self.ledger = breakers.supervise("ledger", start=Ledger, on={})
        self.watcher = breakers.supervise(
            "watcher",
            start=lambda: Watcher(inbox),
            on={OSError: RESTART},
            parent=self.ledger,
            reset_timeout="100ms",
        )
        self.parser = breakers.supervise(
            "parser",
            start=Parser,
            on={ValueError: RESUME, OSError: ESCALATE},
            parent=self.watcher,
            max_wait="5s",
        )
        self.writer = breakers.supervise(
            "writer",
            start=lambda: connect(database),
            stop=sqlite3.Connection.close,
            on={sqlite3.Error: RESTART},
            parent=self.watcher,
            reset_timeout="100ms",
            max_wait="5s",
        )

    def waiting(self) -> list[str]:
        with self.ledger.use() as ledger, self.watcher.use() as watcher:
            return [name for name in watcher.names() if name not in ledger]

    def take(self, name: str) -> None:
        with self.ledger.use() as ledger:
            try:
                with self.parser.use() as parser:
                    cents = parser.cents(name)
            except ValueError:
                ledger[name] = "set aside"
                return
            with self.writer.use() as connection:
                connection.execute("INSERT INTO orders VALUES (?, ?)", (name, cents))
            ledger[name] = "stored"


def main(work: Path) -> None:
    inbox, database = work / "inbox", work / "orders.db"
    (work / "monday").mkdir()
    inbox.symlink_to(work / "monday")
    for name, text in {"a": "490", "b": "lots", "c": "1200", "d": "75", "e": "310"}.items():
        (inbox / name).write_text(text)

    def break_the_connection() -> None:
        with pipeline.writer.use() as connection:
            connection.close()

    def move_the_folder() -> None:
        inbox.unlink()
        inbox.symlink_to((work / "monday").rename(work / "tuesday"))

    faults: dict[str, tuple[str, Callable[[], None]]] = {
        "b": ("resume: a file is not a number", lambda: None),
        "c": ("restart: the connection breaks", break_the_connection),
        "d": ("escalate: the folder moves", move_the_folder),
    }
    with closing(Registry()) as breakers:
        pipeline = Pipeline(breakers, inbox, database)
        while names := pipeline.waiting():
            for name in names:
                if name in faults:
                    story, cause = faults.pop(name)
                    print(story)
                    cause()
                try:
                    pipeline.take(name)
                except (OSError, sqlite3.Error):
                    pipeline.take(name)  # It waits for the rebuild.
        with pipeline.writer.use() as connection, pipeline.ledger.use() as ledger:
            rows, files = connection.execute(
                "SELECT count(*), count(DISTINCT name) FROM orders"
            ).fetchone()
            aside = list(ledger.values()).count("set aside")
            print(f"stored: {rows} rows from {files} files; {aside} set aside")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
