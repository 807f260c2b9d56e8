"""Parked calls in Redis. No key of theirs expires."""

import socket
from collections.abc import Callable, Sequence

from cb_core.stores.parking import ParkStore, QueueStats, Row, UnknownResultError
from cb_core.stores.redis_connection import RedisConnection
from cb_core.util.text import type_and_text

KEYS = (
    "parked",  # A hash: id to "name\nstate\nplace\nparked_at\nversion\nnotes".
    "parked_calls",  # A hash: id to the call.
    "parked_order",  # A sorted set of "name\nstate\nplace\nid",
    "parked_ages",  # and one of "name\nstate\nparked_at\nid".
)

_CLIENT_ERRORS = {"RedisError", "ValkeyError", "RedisClusterException", "ValkeyClusterException"}
_REFUSALS = {"ResponseError", "AuthenticationError", "BusyLoadingError"}
_UNREACHED = (ConnectionRefusedError, FileNotFoundError, socket.gaierror)

# "\11" is the character after "\n", so it ends a range of members that share their first parts.
_COMMON = rf"""
local {", ".join(KEYS)} = unpack(KEYS)
local given, out = cjson.decode(ARGV[1]), {{}}

local function index(id, head)
  local queue, place, at = head:match('^(.-\n.-\n)(.-\n)(.-\n)')
  redis.call('ZADD', parked_order, 0, queue .. place .. id)
  redis.call('ZADD', parked_ages, 0, queue .. at .. id)
end

local function unindex(id, head)
  local queue, place, at = head:match('^(.-\n.-\n)(.-\n)(.-\n)')
  redis.call('ZREM', parked_order, queue .. place .. id)
  redis.call('ZREM', parked_ages, queue .. at .. id)
end

local function put_row(id)
  local head = redis.call('HGET', parked, id)
  if head then out[#out + 1] = {{id, head, redis.call('HGET', parked_calls, id) or ''}} end
end
"""
_BODIES = {
    "add": """
local id, head, call = unpack(given)
if redis.call('HEXISTS', parked, id) == 1 then return out end  -- The client has sent it again.
redis.call('HSET', parked_calls, id, call)
redis.call('HSET', parked, id, head)
index(id, head)
""",
    "count": "out[1] = {tostring(redis.call('ZLEXCOUNT', parked_order, unpack(given)))}\n",
    "stats": r"""
local first = redis.call('ZRANGE', parked_ages, 0, 0)[1]
while first do
  local queue = first:match('^(.-\n.-)\n')
  local from, to = '[' .. queue .. '\n', '(' .. queue .. '\11'
  local last = redis.call('ZREVRANGEBYLEX', parked_order, to, from, 'LIMIT', 0, 1)[1]
  out[#out + 1] = {first, last, tostring(redis.call('ZLEXCOUNT', parked_order, from, to))}
  first = redis.call('ZRANGEBYLEX', parked_ages, to, '+', 'LIMIT', 0, 1)[1]
end
""",
    "rows": r"""
local queue, after, limit = unpack(given)
local from, to = '(' .. queue .. '\n' .. after .. '\11', '(' .. queue .. '\11'
for _, member in ipairs(redis.call('ZRANGEBYLEX', parked_order, from, to, 'LIMIT', 0, limit)) do
  put_row(member:match('[^\n]*$'))
end
""",
    "get": "put_row(given[1])\n",
    "replace": r"""
for _, row in ipairs(given) do
  local id, head, version = unpack(row)
  local old = redis.call('HGET', parked, id)
  if old and old:match('^.-\n.-\n.-\n.-\n(.-)\n') == version then
    unindex(id, old)  -- First: a full Redis lets a script write only once it has begun to.
    redis.call('HSET', parked, id, head)
    index(id, head)
    out[#out + 1] = {id}
  end
end
""",
    "delete": """
for _, id in ipairs(given) do
  local old = redis.call('HGET', parked, id)
  if old then
    unindex(id, old)
    redis.call('HDEL', parked, id)
    redis.call('HDEL', parked_calls, id)
    out[#out + 1] = {id}
  end
end
""",
    "now": "out[1] = redis.call('TIME')\n",
}
_SCRIPTS = {name: f"{_COMMON}{body}return out" for name, body in _BODIES.items()}


class RedisParking(ParkStore):
    def __init__(self, client: Callable[[], RedisConnection], tag: str, label: str) -> None:
        self._keys = [f"{tag}:{key}" for key in KEYS]
        self._label = label
        self._client = client

    def __str__(self) -> str:
        return self._label

    def _run(self, script: str, *given: object) -> list[list[str]]:
        reply = self._client().run(_SCRIPTS[script], self._keys, given)
        return [list(map(as_text, row)) for row in reply]

    def add(self, row: Row) -> None:
        try:
            self._run("add", row.id, _head(row), row.call)
        except Exception as error:
            if not _may_have_landed(error):
                raise
            raise UnknownResultError(type_and_text(error).rstrip(".")) from None

    def count(self, name: str) -> int:
        return int(self._run("count", f"[{name}\n", f"({name}\v")[0][0])

    def stats(self) -> Sequence[QueueStats]:
        stats = []
        for first, last, size in self._run("stats"):
            name, state, oldest, _ = first.split("\n")
            stats.append(QueueStats(name, state, int(size), float(oldest), last.split("\n")[2]))
        return stats

    def rows(self, name: str, state: str, after: str, limit: int) -> Sequence[Row]:
        return [_row(*found) for found in self._run("rows", f"{name}\n{state}", after, str(limit))]

    def get(self, id: str) -> Row | None:
        return next((_row(*found) for found in self._run("get", id)), None)

    def replace(self, rows: Sequence[Row]) -> int:
        return len(self._run("replace", *((r.id, _head(r), str(r.version - 1)) for r in rows)))

    def delete(self, ids: Sequence[str]) -> int:
        return len(self._run("delete", *ids))

    def now(self) -> float:
        ((seconds, microseconds),) = self._run("now")
        return int(seconds) + int(microseconds) / 1e6


def _may_have_landed(error: Exception) -> bool:
    """Tell whether the client gave up on a server that it had reached, and that did not say no."""
    # By name, since the client is either redis-py or valkey-py.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    is_unreached = isinstance(error.__context__, _UNREACHED)
    return bool(kinds & _CLIENT_ERRORS) and not (kinds & _REFUSALS or is_unreached)


def as_text(item: str | bytes) -> str:
    return item if isinstance(item, str) else item.decode(errors="replace")


def _head(row: Row) -> str:
    at = f"{row.parked_at:019.6f}"  # Of one width, so that it sorts as text.
    return "\n".join([row.name, row.state, row.place, at, str(row.version), row.notes])


def _row(id: str, head: str, call: str) -> Row:
    name, state, place, at, version, notes = head.split("\n", 5)
    return Row(id, name, state, place, float(at), int(version), notes, call)
