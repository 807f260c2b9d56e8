"""Keep operators' settings in a private file, for this host's workers that cannot reach the store.

The file's modification time says when a worker last confirmed it. An old file is ignored, since
a forced opening that has long been released would itself be an outage.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

from cb_core.fleet import codec
from cb_core.fleet.view import View
from cb_core.stores.base import Record
from cb_core.util.clock import Clock
from cb_core.util.logs import Warnings
from cb_core.util.process import private_path
from cb_core.util.text import type_and_text

TRUSTED_SECONDS = 600.0
_REFRESH_SECONDS = 30.0


@dataclass(eq=False, repr=False)
class LocalCopy:
    view: View
    host: str
    clock: Clock

    def __post_init__(self) -> None:
        self._saved_changes = -1  # The view's count, when it was last saved.
        self._confirmed_at = self._consulted_at = -inf
        self._text = ""  # As last read or written,
        self._data: dict[str, Any] = {}  # and the records in it.
        self._warnings = Warnings()

    def save(self) -> None:
        """Write what the store has just said. Called on the sync thread."""
        view, now = self.view, self.clock.monotonic()
        if view.changes == self._saved_changes and now - self._confirmed_at < _REFRESH_SECONDS:
            return
        try:
            if (path := self._path()) and not self._write(path, age=now - view.confirmed_at):
                return
        except OSError as error:
            self._warnings.once(
                "save",
                f"Cannot keep a local copy of the switches ({type_and_text(error)}), so a worker "
                "that starts while the store is down will not obey them. Set TMPDIR to a writable "
                "local folder.",
            )
        self._saved_changes, self._confirmed_at = view.changes, now

    def consult(self) -> None:
        """Apply what is newer in the file, when the store has not answered."""
        now = self.clock.monotonic()
        if now - self._consulted_at < self.view.clock.interval:
            return
        try:
            if path := self._path():
                self._recall(path)
                # A worker that heard the switches from the store obeys them for as long as it is
                # down, so new workers should too. One that only read the file lets it grow old.
                if now - self._confirmed_at < TRUSTED_SECONDS:
                    os.utime(path, (self.clock.time(),) * 2)
                    self._confirmed_at = now
        except OSError as error:
            if error.errno is None:  # Such as the TimeoutError of the app's own alarm.
                raise
        self._consulted_at = now

    def _path(self) -> Path | None:
        address = self.view.store.address
        return None if address is None else private_path(f"switches\n{self.host}\n{address}")

    def _write(self, path: Path, age: float) -> bool:
        """Return False if another worker has written what it heard more recently."""
        import tempfile  # It is slow to import.

        wall, records = self.clock.time(), self.view.operators_records()
        with suppress(FileNotFoundError):
            if 0 <= wall - path.stat().st_mtime < age - 0.001:
                return False
        if not records:
            path.unlink(missing_ok=True)
            return True
        skew = self.clock.monotonic() + self.view.offset - wall
        data = {f"{record.kind}\n{record.name}": record.data for record in records}
        self._text, self._data = codec.dump({"skew": skew, "records": data}), data
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "draft")
            draft.write_text(self._text)
            os.utime(draft, (wall - age,) * 2)
            draft.replace(path)
        return True

    def _recall(self, path: Path) -> None:
        try:
            if abs(self.clock.time() - path.stat().st_mtime) > TRUSTED_SECONDS:
                raise ValueError("it is too old")
            if (text := path.read_text()) == self._text:
                return
            fields = codec.load(text)
            skew = codec.convert(fields.get("skew", 0), float)  # Store's clock minus host's.
            data = codec.convert(fields.get("records", {}), dict[str, str])
            keys = [key.split("\n") for key in data if data[key] != self._data.get(key)]
            records = [Record(kind, name, data[f"{kind}\n{name}"]) for kind, name in keys]
        except (FileNotFoundError, ValueError):
            self.view.forget_recalled()
            self._text, self._data = "", {}
            return
        self.view.recall(records, self.clock.time() + skew - self.clock.monotonic())
        self._text, self._data = text, data
