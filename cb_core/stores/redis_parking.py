"""Parked calls in Redis. No key of theirs expires."""

import socket
from collections.abc import Callable, Sequence

from cb_core.errors import StoreError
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

-- A field of INFO, or '' if the server or its ACL does not tell.
local function info(section, field)
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and text:match(field .. ':([%w-]+)') or ''
end

local function evicting_policy()
  return info('memory', 'maxmemory_policy'):match('^allkeys.*')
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
local policy = evicting_policy()
if policy then return {{policy}} end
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
    "evicting_policy": "out[1] = {evicting_policy() or ''}\n",
    "risks": """
local others = ''
for _, key in ipairs(redis.call('SCAN', 0, 'COUNT', 1000)[2]) do
  if not key:match('^{.-}:') then others = 'yes' end
end
out[1] = {info('persistence', 'aof_enabled'), others}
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
        return _texts(self._client().run(_SCRIPTS[script], self._keys, given))

    def _write(self, script: str, *given: object) -> list[list[list[str]]]:
        """Return the reply of each primary that it ran on. The last is from the present one."""
        return list(map(_texts, self._client().run_durably(_SCRIPTS[script], self._keys, given)))

    def refusal(self) -> str | None:
        ((policy,),) = self._run("evicting_policy")
        return _why_refused(policy) if policy else None

    def risks(self) -> list[str]:
        ((has_append_only_file, has_other_keys),) = self._run("risks")
        risks = []
        if not has_append_only_file:
            risks.append(
                f"Cannot tell whether {self} would evict parked calls or lose them in a crash, "
                "since it refuses INFO. Give its ACL user `+info`."
            )
        elif has_append_only_file == "0":
            risks.append(
                f"A crash of {self} would lose the calls that were parked since its last "
                "snapshot. Set `appendonly yes` and `appendfsync always`."
            )
        if has_other_keys:
            risks.append(
                f"Parked calls share a database of {self} with other keys, so a flush, such as "
                "Django's cache.clear(), would delete them. Give them a database of their own."
            )
        return risks

    def add(self, row: Row) -> None:
        try:
            refused = self._write("add", row.id, _head(row), row.call)[-1]
        except Exception as error:
            if not _may_have_landed(error):
                raise
            raise UnknownResultError(type_and_text(error).rstrip(".")) from None
        if refused:
            raise StoreError(_why_refused(policy=refused[0][0]))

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
        changes = [(row.id, _head(row), str(row.version - 1)) for row in rows]
        return len(self._write("replace", *changes)[-1])

    def delete(self, ids: Sequence[str]) -> int:
        return len({id for reply in self._write("delete", *ids) for (id,) in reply})

    def now(self) -> float:
        ((seconds, microseconds),) = self._run("now")
        return int(seconds) + int(microseconds) / 1e6


def _why_refused(policy: str) -> str:
    return (
        f"its maxmemory-policy is {policy}, which would evict parked calls; set it to noeviction, "
        "or set park_store to another store"
    )


def _may_have_landed(error: Exception) -> bool:
    """Tell whether the client gave up on a server that it had reached, and that did not say no."""
    # By name, since the client is either redis-py or valkey-py.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    is_unreached = isinstance(error.__context__, _UNREACHED)
    return bool(kinds & _CLIENT_ERRORS) and not (kinds & _REFUSALS or is_unreached)


def _texts(reply: Sequence[Sequence[str | bytes]]) -> list[list[str]]:
    return [list(map(as_text, row)) for row in reply]


def as_text(item: str | bytes) -> str:
    return item if isinstance(item, str) else item.decode(errors="replace")


def _head(row: Row) -> str:
    at = f"{row.parked_at:019.6f}"  # Of one width, so that it sorts as text.
    return "\n".join([row.name, row.state, row.place, at, str(row.version), row.notes])


def _row(id: str, head: str, call: str) -> Row:
    name, state, place, at, version, notes = head.split("\n", 5)
    return Row(id, name, state, place, float(at), int(version), notes, call)
