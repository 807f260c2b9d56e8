"""Parked calls in Redis. No key of theirs expires."""

import socket
from collections.abc import Callable, Sequence

from cb_core.errors import StoreError
from cb_core.stores.parking import ParkStore, QueueStats, Row, UnknownResultError
from cb_core.stores.redis.connection import RedisConnection
from cb_core.util.text import type_and_text

KEYS = (
    "parked",  # A hash: id to "name\nstate\nplace\nparked_at\nversion\nnotes".
    "parked_calls",  # A hash: id to the call.
    "parked_order",  # A sorted set of "name\nstate\nplace\nid",
    "parked_ages",  # and one of "name\nstate\nparked_at\nid".
    "parked_turns",  # A hash: id to "order_key\nturn", if the call has a turn.
    "parked_lines",  # A sorted set of "order_key\nturn\nid", for those with a key.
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

local function join_line(id, key, turn)
  redis.call('HSET', parked_turns, id, key .. '\n' .. turn)
  if key ~= '' then redis.call('ZADD', parked_lines, 0, key .. '\n' .. turn .. '\n' .. id) end
end

local function leave_line(id)
  local old = redis.call('HGET', parked_turns, id)
  if not old then return nil end
  redis.call('HDEL', parked_turns, id)
  redis.call('ZREM', parked_lines, old .. '\n' .. id)
  return old:match('%d+$')
end

local function put_row(id)
  local head = redis.call('HGET', parked, id)
  if head then
    local turn = redis.call('HGET', parked_turns, id) or '\n0'
    out[#out + 1] = {{id, head, redis.call('HGET', parked_calls, id) or '', turn}}
  end
end
"""
_BODIES = {
    "add": r"""
local id, head, call, key, turn = unpack(given)
if redis.call('HEXISTS', parked, id) == 1 then return out end  -- The client has sent it again.
local policy = evicting_policy()
if policy then return {{policy}} end
redis.call('HSET', parked_calls, id, call)
redis.call('HSET', parked, id, head)
index(id, head)
if key ~= '' then
  local from, to = '[' .. key .. '\n', '(' .. key .. '\11'
  local last = redis.call('ZREVRANGEBYLEX', parked_lines, to, from, 'LIMIT', 0, 1)[1]
  turn = math.max(tonumber(turn), last and tonumber(last:match('\n(%d+)\n')) + 1 or 0)
  join_line(id, key, string.format('%016.0f', turn))
end
""",
    "line": r"""
local from, to = '[' .. given[1] .. '\n', '(' .. given[1] .. '\11'
for _, member in ipairs(redis.call('ZRANGEBYLEX', parked_lines, from, to, 'LIMIT', 0, given[2])) do
  put_row(member:match('[^\n]*$'))
end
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
  local id, head, version, key = unpack(row)
  local old = redis.call('HGET', parked, id)
  if old and old:match('^.-\n.-\n.-\n.-\n(.-)\n') == version then
    unindex(id, old)  -- First: a full Redis lets a script write only once it has begun to.
    redis.call('HSET', parked, id, head)
    index(id, head)
    local turn = leave_line(id)
    if turn then join_line(id, key, turn) end
    out[#out + 1] = {id}
  end
end
""",
    "delete": """
for _, id in ipairs(given) do
  local old = redis.call('HGET', parked, id)
  if old then
    unindex(id, old)
    leave_line(id)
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
            given = row.id, _head(row), row.call, row.order_key, str(row.turn)
            refused = self._write("add", *given)[-1]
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

    def line(self, order_key: str, limit: int) -> Sequence[Row]:
        return [_row(*found) for found in self._run("line", order_key, str(limit))]

    def get(self, id: str) -> Row | None:
        return next((_row(*found) for found in self._run("get", id)), None)

    def replace(self, rows: Sequence[Row]) -> int:
        changes = [(row.id, _head(row), str(row.version - 1), row.order_key) for row in rows]
        return len(self._write("replace", *changes)[-1])

    def delete(self, ids: Sequence[str]) -> int:
        return len({id for reply in self._write("delete", *ids) for (id,) in reply})

    def end_thread(self) -> None:
        self._client().close()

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


def _row(id: str, head: str, call: str, line: str) -> Row:
    name, state, place, at, version, notes = head.split("\n", 5)
    order_key, turn = line.split("\n")
    return Row(id, name, state, place, float(at), int(version), notes, call, order_key, int(turn))
