"""A store in Redis or Valkey, shared by every process that can reach it.

Each method of the contract is one Lua script, and one round trip. Every script gets the same keys,
and its arguments as one JSON object. Numbers that must stay exact travel as text, because Lua would
round them on the way out.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from cb_core.errors import ConfigError
from cb_core.stores import base
from cb_core.stores.base import (
    FORMAT,
    MARK_LENGTH,
    MARKS_LENGTH,
    Changes,
    JournalEntry,
    Keys,
    Page,
    Record,
    Report,
    Revision,
    Store,
)
from cb_core.stores.redis.connection import RedisConnection, RedisUrl
from cb_core.stores.redis.parking import RedisParking, as_text
from cb_core.stores.redis.sentinel import SentinelConnection, Sentinels
from cb_core.util.process import PerProcess
from cb_core.util.text import quoted

if TYPE_CHECKING:
    from redis import Redis, RedisCluster
    from valkey import Valkey, ValkeyCluster

__all__ = ["RedisStore"]

PREFIX = "breakerboard"
KEYS = (
    "records",  # A hash: "kind\nname" to "version\nexpires\n=data", and the head's three fields.
    "versions",  # A sorted set of the records, by version,
    "record_ends",  # and one by expiry.
    "reports",  # A hash: "name\nworker" to "expires\ndata".
    "report_names",  # A sorted set of the reports, by name,
    "report_ends",  # and one by expiry.
    "journal",  # A hash: id to "position\nat\naudit\nname\ndata".
    "shelves",  # The journal's index: "name\naudit\nposition\nid", each also with an empty name.
    "journal_times",  # A sorted set of the entries that may be pruned, by time.
)

# After those, a script about pages gets its partitions: each a hash of name to "expires\ndata".
_COMMON = rf"""
local {", ".join(KEYS)} = unpack(KEYS, 1, {len(KEYS)})
local partitions = {{unpack(KEYS, {len(KEYS) + 1})}}
local given = cjson.decode(ARGV[1])
local head = redis.call('HMGET', records, 'format', 'epoch', 'counter')
if head[1] and tonumber(head[1]) > {FORMAT} then return {{head[1]}} end
local epoch, counter = head[2] or '', tonumber(head[3] or 0)
local out = {{'{FORMAT}'}}

local function put(value) out[#out + 1] = value end
local function whole(number) return string.format('%.0f', number) end

local function milliseconds()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function put_fields(hash, fields)
  for _, field in ipairs(fields) do
    local value = redis.call('HGET', hash, field)
    if value then put(field) put(value) end
  end
end

local function append(entries)
  for _, entry in ipairs(entries) do
    local id, name, at, audit, data = unpack(entry)
    if redis.call('HEXISTS', journal, id) == 0 then
      local position = string.format('%016.0f', redis.call('HINCRBY', journal, '', 1))
      local place = '\n' .. audit .. '\n' .. position .. '\n' .. id
      redis.call('HSET', journal, id, table.concat({{position, at, audit, name, data}}, '\n'))
      redis.call('ZADD', shelves, 0, place, 0, name .. place)
      if audit == '0' then redis.call('ZADD', journal_times, at, id) end
    end
  end
end

local function drop_report(field)
  redis.call('HDEL', reports, field)
  redis.call('ZREM', report_names, field)
  redis.call('ZREM', report_ends, field)
end
"""

_BODIES = {
    # It only reads, so it works on a replica and on a server that is out of memory.
    "changes": rf"""
put(epoch) put(whole(counter)) put(whole(milliseconds()))
local since = tonumber(given.counter)
if since == 0 or counter < since or not epoch:find(given.marks:sub(1, {MARK_LENGTH}), 1, true) then
  put_fields(records, redis.call('HKEYS', records))
elseif counter > since then
  put_fields(records, redis.call('ZRANGEBYSCORE', versions, '(' .. given.counter, '+inf'))
end
""",
    "select": r"""
put(epoch) put(whole(counter)) put(whole(milliseconds()))
put_fields(records, given.fields)
if #given.kinds > 0 then
  local kinds = {}
  for _, kind in ipairs(given.kinds) do kinds[kind] = true end
  for _, field in ipairs(redis.call('HKEYS', records)) do
    if kinds[field:match('^(.-)\n') or ''] then put_fields(records, {field}) end
  end
end
""",
    "write": rf"""
for _, record in ipairs(given.records) do
  local stored = redis.call('HGET', records, record[1])
  if (stored and stored:match('^%d+') or '0') ~= record[2] then return out end
end
if given.audit or epoch == '' then epoch = (given.mark .. epoch):sub(1, {MARKS_LENGTH}) end
local version = whole(math.max(counter + 1, milliseconds()))
redis.call('HSET', records, 'format', {FORMAT}, 'epoch', epoch, 'counter', version)
for _, record in ipairs(given.records) do
  local field, _, expires, data = unpack(record)
  redis.call('HSET', records, field, version .. '\n' .. expires .. '\n' .. data)
  redis.call('ZADD', versions, version, field)
  if expires == '' then
    redis.call('ZREM', record_ends, field)
  else
    redis.call('ZADD', record_ends, expires, field)
  end
end
append(given.entries)
put(epoch) put(version)
""",
    "publish": r"""
for _, report in ipairs(given.reports) do
  local field, expires, data = unpack(report)
  redis.call('HSET', reports, field, expires .. '\n' .. data)
  redis.call('ZADD', report_names, 0, field)
  redis.call('ZADD', report_ends, expires, field)
end
append(given.entries)
-- If every worker dies, none is left to prune. Then the keys themselves expire.
local last = redis.call('ZRANGE', report_ends, -1, -1, 'WITHSCORES')[2]
if last then
  local moment = whole(math.max(last * 1000, milliseconds() + 60000))
  for _, key in ipairs({reports, report_names, report_ends}) do
    redis.call('PEXPIREAT', key, moment)
  end
end
""",
    "withdraw": r"""
for _, field in ipairs(given.fields) do drop_report(field) end
""",
    "reports": r"""
if given.names == cjson.null then
  put_fields(reports, redis.call('ZRANGEBYSCORE', report_ends, '(' .. given.now, '+inf'))
else
  for _, name in ipairs(given.names) do
    local from, to = '[' .. name .. '\n', '(' .. name .. '\11'
    put_fields(reports, redis.call('ZRANGEBYLEX', report_names, from, to))
  end
end
""",
    "journal": r"""
for _, audit in ipairs(given.kinds) do
  local prefix = given.name .. '\n' .. audit
  local from, to = '(' .. prefix .. '\11', '[' .. prefix .. '\n'
  for _, place in ipairs(redis.call('ZREVRANGEBYLEX', shelves, from, to, 'LIMIT', 0, given.limit))
  do
    put_fields(journal, {place:match('[^\n]*$')})
  end
end
""",
    "prune": r"""
for _, field in ipairs(redis.call('ZRANGEBYSCORE', report_ends, '-inf', given.now)) do
  drop_report(field)
end
for _, field in ipairs(redis.call('ZRANGEBYSCORE', record_ends, '-inf', given.now)) do
  redis.call('HDEL', records, field)
  redis.call('ZREM', versions, field)
  redis.call('ZREM', record_ends, field)
end

local function drop_entry(id)
  local position, name = (redis.call('HGET', journal, id) or ''):match('^(%d+)\n.-\n.\n(.-)\n')
  if position then
    local place = '\n0\n' .. position .. '\n' .. id
    redis.call('ZREM', shelves, place, name .. place)
  end
  redis.call('HDEL', journal, id)
  redis.call('ZREM', journal_times, id)
end

for _, id in ipairs(redis.call('ZRANGEBYSCORE', journal_times, '-inf', '(' .. given.before)) do
  drop_entry(id)
end
local extra = redis.call('ZREVRANGEBYLEX', shelves, '(\n0\11', '[\n0\n', 'LIMIT', given.keep, -1)
for _, place in ipairs(extra) do
  drop_entry(place:match('[^\n]*$'))
  redis.call('ZREM', shelves, place)
end
""",
    "pages": r"""
for number, partition in ipairs(partitions) do
  local names = given.names
  if names == cjson.null then names = redis.call('HKEYS', partition) end
  for _, name in ipairs(names) do
    if given.limit ~= cjson.null and #out > 3 * given.limit then return out end
    local value = redis.call('HGET', partition, name)
    if value then put(tostring(number)) put(name) put(value) end
  end
end
""",
    "write_pages": r"""
if given.expected ~= cjson.null then
  local number, name, data = unpack(given.expected)
  local stored = redis.call('HGET', partitions[number], name)
  if (stored and stored:gsub('^[^\n]*\n', '', 1) or cjson.null) ~= data then return out end
end
for _, page in ipairs(given.pages) do
  local number, name, value = unpack(page)
  if value == cjson.null then
    redis.call('HDEL', partitions[number], name)
  else
    redis.call('HSET', partitions[number], name, value)
  end
end
-- A partition lasts for as long as its longest-lived page.
for number, last in ipairs(given.lasts) do
  local left = tonumber(last) * 1000 - milliseconds()
  if tonumber(last) > 0 and redis.call('PTTL', partitions[number]) < math.max(left, 1) then
    redis.call('PEXPIRE', partitions[number], whole(math.max(left, 1)))
  end
end
put('written')
""",
    "prune_pages": r"""
for _, partition in ipairs(partitions) do
  for _, name in ipairs(redis.call('HKEYS', partition)) do
    local expires = tonumber(redis.call('HGET', partition, name):match('^[^\n]*'))
    if (expires or 0) <= tonumber(given.now) then redis.call('HDEL', partition, name) end
  end
end
""",
}

# A script answers with the format that it found, and then with its own output.
SCRIPTS = {method: f"{_COMMON}{body}return out" for method, body in _BODIES.items()}
# Scripts that are safe to repeat when their connection is cut.
_READS = {"changes", "select", "reports", "journal", "pages"}


class RedisStore(Store):
    """Takes a URL, or a redis-py or valkey-py client such as a Sentinel's master or a cluster's.

    A ready client keeps its own timeouts and retries, and is never closed. Of a Sentinel's, only
    the settings are used.
    """

    durable = False  # A stock Redis saves only now and then, and is often someone's cache.

    def __init__(
        self,
        server: "str | Redis | RedisCluster | Valkey | ValkeyCluster",
        *,
        prefix: str | None = None,
    ) -> None:
        connection: Callable[..., RedisConnection]
        if isinstance(server, str):
            url = RedisUrl(server)
            if prefix is not None and url.prefix is not None:
                raise ConfigError(
                    "The Redis store's prefix is given twice. Remove it from the URL."
                )
            prefix, self._where = url.prefix if prefix is None else prefix, f" {url.place}"
            connection = partial(RedisConnection, url.library, url.connect, is_ours=True)
            self._server = _server_of(url.connect())
        else:
            self._where = ""
            library = _library_of(server)
            pool = getattr(server, "connection_pool", None)
            if isinstance(pool, library.SentinelConnectionPool):
                sentinels = PerProcess(partial(Sentinels, library, pool))
                connection = partial(SentinelConnection, library, pool, sentinels)
            else:
                connection = partial(RedisConnection, library, lambda: server, is_ours=False)
            self._server = _server_of(server)
        prefix = PREFIX if prefix is None else prefix
        if not isinstance(prefix, str) or not re.fullmatch(r"[\w.:/-]{1,100}", prefix.strip()):
            raise ConfigError(
                f"Invalid prefix={quoted(prefix)}: expected up to 100 letters, digits and . : / - _"
            )
        # The braces are a hash tag, which keeps all the keys on one node of a cluster.
        self._tag = f"{{{prefix.strip()}}}"
        self._keys = [f"{self._tag}:{key}" for key in KEYS]
        self._client = PerProcess(lambda: connection(self._tag))
        # Callers park at any moment, however long after the last one, and on their own threads.
        self._parking_client = PerProcess(lambda: connection(self._tag, replace_when_idle=True))

    def __str__(self) -> str:
        return f"the Redis store{self._where}"

    @property
    def identity(self) -> str:
        return f"{self} {self._tag}"

    @property
    def address(self) -> str | None:
        return self._server and f"{self._server} {self._tag}"

    def _run(self, script: str, partitions: Keys = (), /, **given: object) -> list[str]:
        keys = [*self._keys, *(f"{self._tag}:pages:{partition}" for partition in partitions)]
        reply = self._client.get().run(SCRIPTS[script], keys, given, only_reads=script in _READS)
        return _checked(reply)

    def parking(self) -> RedisParking:
        return RedisParking(self._parking_client.get, self._tag, str(self))

    def parking_refusal(self) -> str | None:
        with closing(self._parking_client.get()):  # This process may never park a call.
            return self.parking().refusal()

    def parking_risks(self) -> Sequence[str]:
        return self.parking().risks()

    def close(self) -> None:
        for client in (self._client.peek(), self._parking_client.peek()):
            if client:
                client.close()

    def changes(self, since: Revision) -> Changes:
        return _changes(self._run("changes", marks=since.marks, counter=str(since.counter)))

    def select(self, kinds: Keys, keys: Sequence[tuple[str, str]]) -> Changes:
        return _changes(self._run("select", kinds=kinds, fields=["\n".join(key) for key in keys]))

    def write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> Revision | None:
        rows = [
            (
                f"{record.kind}\n{record.name}",
                str(record.version),
                "" if record.expires is None else repr(record.expires),
                "" if record.data is None else f"={record.data}",
            )
            for record in records
        ]
        audit, mark = any(entry.audit for entry in entries), base.new_mark()
        given = {"records": rows, "entries": _rows(entries), "audit": audit, "mark": mark}
        reply = self._write_for_an_operator(given) if audit else self._run("write", **given)
        return Revision(reply[0], int(reply[1])) if reply else None

    def _write_for_an_operator(self, given: dict[str, Any]) -> list[str]:
        """Workers write their own records again if a failover loses them. A command cannot."""
        replies = self._client.get().run_durably(SCRIPTS["write"], self._keys, given)
        first, last = _checked(replies[0]), _checked(replies[-1])
        # A new primary that had received the write takes its repeat for a conflict.
        if first and not last and given["mark"] in self.select([], []).revision.marks:
            return first
        return last

    def publish(self, reports: Sequence[Report], entries: Sequence[JournalEntry]) -> None:
        rows = [(f"{r.name}\n{r.worker}", repr(r.expires), r.data) for r in reports]
        self._run("publish", reports=rows, entries=_rows(entries))

    def withdraw(self, worker: str, names: Keys) -> None:
        self._run("withdraw", fields=[f"{name}\n{worker}" for name in names])

    def reports(self, now: float, names: Keys | None = None) -> Sequence[Report]:
        found = []
        for field, value in _pairs(self._run("reports", now=repr(now), names=names)):
            (name, _, worker), (expires, _, data) = field.partition("\n"), value.partition("\n")
            found.append(Report(name, worker, data, _number(expires, now + 1)))
        return [report for report in found if report.expires > now]

    def journal(self, name: str | None, limit: int, audit_only: bool) -> Sequence[JournalEntry]:
        kinds = ["1"] if audit_only else ["0", "1"]
        stored = _pairs(self._run("journal", name=name or "", kinds=kinds, limit=str(limit)))
        entries = []
        # Each value begins with its position.
        for key, value in sorted(stored, key=lambda pair: pair[1], reverse=True)[:limit]:
            _, at, audit, breaker, data = _parts(value, 5)
            entries.append(JournalEntry(key, breaker, _number(at, 0), audit == "1", data))
        return entries

    def prune(self, now: float, before: float, keep: int) -> None:
        self._run("prune", now=repr(now), before=repr(before), keep=str(keep))

    def pages(
        self, partitions: Keys, names: Keys | None = None, limit: int | None = None
    ) -> Sequence[Page]:
        reply, found = self._run("pages", partitions, names=names, limit=limit), []
        for number, name, value in zip(reply[::3], reply[1::3], reply[2::3], strict=True):
            expires, newline, data = value.partition("\n")
            data = data if newline else value
            found.append(Page(partitions[int(number) - 1], name, data, _number(expires, 0)))
        return found

    def write_pages(self, pages: Sequence[Page], expected: Page | None = None) -> bool:
        expiries: dict[str, float] = {}
        for page in pages:
            expiries[page.partition] = max(expiries.get(page.partition, 0), page.expires)
        numbers = {partition: number for number, partition in enumerate(expiries, 1)}
        reply = self._run(
            "write_pages",
            list(expiries),
            pages=[
                (numbers[partition], name, None if data is None else f"{expires!r}\n{data}")
                for partition, name, data, expires in pages
            ],
            expected=expected and (numbers[expected.partition], expected.name, expected.data),
            lasts=list(map(repr, expiries.values())),
        )
        return bool(reply)

    def prune_pages(self, now: float, mixed: Keys) -> None:
        self._run("prune_pages", mixed, now=repr(now))


def _library_of(client: object) -> ModuleType:
    for name in ("redis", "valkey"):
        library = sys.modules.get(name)  # If the client is one of its, it has been imported.
        if library and isinstance(client, library.Redis | library.RedisCluster):
            return library
    raise ConfigError(
        "Invalid store: expected a Redis URL or a client that is not async, "
        f"not {type(client).__module__}.{type(client).__name__}."
    )


def _checked(reply: Sequence[str | bytes]) -> list[str]:
    found, *rest = map(as_text, reply)
    base.check_format(int(found))
    return rest


def _changes(reply: Sequence[str]) -> Changes:
    marks, counter, now, *rest = reply
    records = [_record(field, value) for field, value in _pairs(rest) if "\n" in field]
    return Changes(Revision(marks, int(counter)), int(now) / 1000, records)


def _server_of(client: Any) -> str | None:
    """Name a client's server and database, in the same way in every process that uses them."""
    pool = getattr(client, "connection_pool", None)
    if pool is None:  # A cluster's nodes come and go.
        return None
    place = {key: pool.connection_kwargs.get(key) for key in ("host", "port", "path", "db")}
    if sentinel := getattr(pool, "sentinel_manager", None):
        place |= {"master": pool.service_name, "sentinels": [*map(_server_of, sentinel.sentinels)]}
    return repr(place)


def _rows(entries: Sequence[JournalEntry]) -> list[tuple[str, ...]]:
    return [(e.id, e.name, repr(e.at), str(int(e.audit)), e.data) for e in entries]


# A value that someone damaged is passed on as it is, for the reader of its JSON to report.


def _record(field: str, value: str) -> Record:
    (kind, name), (_, expires, data) = _parts(field, 2), _parts(value, 3)
    version = re.match(r"[0-9]+", value)
    return Record(
        kind,
        name,
        None if re.fullmatch(r"\d+\n.*\n", value) else data.removeprefix("="),
        int(version[0]) if version else 0,
        _number(expires, 0) or None,
    )


def _parts(text: str, count: int) -> list[str]:
    return [*text.split("\n", count - 1), *[""] * count][:count]


def _number(text: str, default: float) -> float:
    with suppress(ValueError):
        return float(text)
    return default


def _pairs(items: Sequence[str]) -> Iterator[tuple[str, str]]:
    return zip(items[::2], items[1::2], strict=True)
