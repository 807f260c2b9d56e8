"""A worker whose dependency is down while a file exists. Its waits are shorter than usual."""

import sys
import time
from contextlib import suppress
from pathlib import Path

from cb_core import Registry, RejectedError
from cb_core.features.incidents import notifier, record

notifier.GATHER_SECONDS, notifier.LEASE_SECONDS = 0.5, 3

store, url, folder = sys.argv[1:]
breakers = Registry(store, notify=[url], sync_interval=0.2)
policy = {"reset_timeout": 0.3, "max_reset_timeout": 0.5}


@breakers.protect("payments", **policy)
def charge():
    if Path(folder, "down").exists():
        raise ConnectionError("no route")


print("ready", flush=True)
while True:
    if Path(folder, "stable").exists():  # Only now, or a slow machine would end it between flaps.
        record.QUIET_SECONDS = 1
    with suppress(ConnectionError, RejectedError):
        charge()
    time.sleep(0.05)
