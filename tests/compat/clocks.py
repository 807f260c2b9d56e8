"""Set every store's clock, so that a sample is read at a chosen age and with no byte changed."""

import time
from contextlib import suppress
from types import SimpleNamespace

MADE_AT = 1_748_779_200  # Noon on 1 June 2025, UTC. Every sample is made as if then.

# Redis has no setting for its clock, so each script gets a `redis` that shifts the times.
_LUA = """
local real = redis
local redis = setmetatable({call = function(command, ...)
  if command == 'TIME' then
    local time = real.call('TIME')
    return {tostring(time[1] - (LAG)), time[2]}
  elseif command == 'PEXPIREAT' then
    local key, moment = ...
    return real.call(command, key, string.format('%.0f', moment + 1000 * (LAG)))
  end
  return real.call(command, ...)
end}, {__index = real})
"""


def set_clocks(patch, moment):
    """Have the servers' clocks run on from `moment`, and return such a clock for a `Registry`."""
    # Not at the top: the maker must first choose the version.
    from cb_core.stores.redis import SCRIPTS

    try:
        from cb_core.stores.sql_connection import CLOCKS
    except ImportError:  # Earlier versions have them here.
        from cb_django.store.connection import CLOCKS

    lag = int(time.time() - moment)
    for vendor, sql in CLOCKS.items():
        patch.setitem(CLOCKS, vendor, f"({sql}) - ({lag})")
    for method, lua in SCRIPTS.items():
        patch.setitem(SCRIPTS, method, _LUA.replace("LAG", str(lag)) + lua)
    with suppress(ImportError):  # Early versions park no calls.
        from cb_core.stores.redis.parking import _BODIES

        patch.setitem(_BODIES, "now", _LUA.replace("LAG", str(lag)) + _BODIES["now"])
    return SimpleNamespace(monotonic=time.monotonic, time=lambda: time.time() - lag)
