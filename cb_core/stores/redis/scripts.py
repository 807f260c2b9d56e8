"""The Redis store's Lua. Each script is one method of the contract, and one round trip.

Every script gets the same keys, and its arguments as one JSON object. Numbers that must stay exact
travel as text, because Lua would round them on the way out.
"""

from cb_core.stores.base import FORMAT, MARK_LENGTH, MARKS_LENGTH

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
