"""A process that parks calls or replays them: STORE UPSTREAM (park COUNT | replay)."""

import json
import os
import sys
from urllib.request import ProxyHandler, build_opener

from benchmarks.connect import connect
from cb_core import Parked, Registry, idempotency_key, park
from cb_core.control_room import cli

address, upstream, role, *rest = sys.argv[1:]
quick = {"reset_timeout": 0.1, "max_reset_timeout": 0.2, "probe_timeout": 1, "failure_threshold": 3}
store = connect(json.loads(address))
breakers = Registry(store, park_store=store, defaults=quick, sync_interval=0.1)
opener = build_opener(ProxyHandler({}))


@breakers.protect("mail", fallback={Exception: park(lease=10)})
def send(number):
    opener.open(f"{upstream}/{idempotency_key()}/{os.getpid()}", timeout=60).close()


if role == "replay":
    sys.exit(cli.main(["replay", "--watch", "--rate=off"], breakers))

# While the upstream is up `send` parks nothing, so a breaker that is forced open parks instead.
forced_open = Registry(park_store=store)
forced_open.control.force_open("mail")
park_at_once = forced_open.protect("mail", fallback=park(lease=10))(send.__wrapped__)

for number in range(int(rest[0])):
    receipt = send(number)
    print((receipt if isinstance(receipt, Parked) else park_at_once(number)).id)
