"""The registry's Lua scripts. Leases are timed by Redis's clock, so no two hosts' clocks need agree."""

from inferbus.registry.records import FORMAT

CHANGES = f"inferbus:v{FORMAT}:changes"
KEYS = [
    f"{{inferbus:v{FORMAT}}}:{name}"
    for name in (
        "epoch",
        "workers",
        "revisions",
        "leases",
        "totals",
        "waiting",
        "sequences",
        "metrics",
        "orders",
        "orders-revision",
        "written-at",
        "order-stamps",
    )
]
WORKERS_KEY = KEYS[1]

_PRELUDE = """
local epoch, workers, revisions, leases, totals, waiting, sequences, metrics, orders, orders_revision = unpack(KEYS)
local written_at, stamps = KEYS[11], KEYS[12]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
"""

# For readers of leases. While Redis refuses writes nobody can renew one, so time stands still at the last write.
_LEASE_PRELUDE = f"""{_PRELUDE}
local refusal = redis.pcall('SET', written_at, now).err
if refusal then now = tonumber(redis.call('GET', written_at)) or now end
"""

# ARGV: worker, record, revision, lease in ms, how long to remember in ms, channel
ANNOUNCE = f"""{_PRELUDE}
redis.call('SETNX', epoch, ARGV[3])
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', leases, '-inf', now - ARGV[5])) do
    for _, hash in ipairs({{workers, revisions, waiting, sequences, metrics}}) do redis.call('HDEL', hash, gone) end
    redis.call('ZREM', leases, gone)
end
redis.call('HSET', workers, ARGV[1], ARGV[2])
redis.call('HSET', revisions, ARGV[1], ARGV[3])
redis.call('ZADD', leases, now + ARGV[4], ARGV[1])
redis.call('PUBLISH', ARGV[6], '')
"""

# ARGV: worker, lease in ms (0 ends it), channel
RENEW = f"""{_PRELUDE}
if redis.call('HEXISTS', workers, ARGV[1]) == 0 then return 0 end
redis.call('ZADD', leases, now + ARGV[2], ARGV[1])
if ARGV[2] == '0' then redis.call('PUBLISH', ARGV[3], '') end
return 1
"""

# ARGV: how long to remember in ms. Gives the epoch, the orders' revision, each
# worker's id, revision and whether it is live, and why Redis refuses writes, if it does.
ROLL = f"""{_LEASE_PRELUDE}
local roll, ends = {{}}, redis.call('ZRANGEBYSCORE', leases, now - ARGV[1], '+inf', 'WITHSCORES')
for i = 1, #ends, 2 do
    local live = tonumber(ends[i + 1]) > now and 1 or 0
    table.insert(roll, {{ends[i], redis.call('HGET', revisions, ends[i]) or '', live}})
end
return {{redis.call('GET', epoch) or '', redis.call('GET', orders_revision) or '', roll, refusal or ''}}
"""

# ARGV: worker, sequence, its waiting counts, and a list of [field, value, whether to keep the larger instead of adding]
ADD_COUNTS = f"""{_PRELUDE}
if redis.call('HGET', sequences, ARGV[1]) == ARGV[2] then return end
redis.call('HSET', sequences, ARGV[1], ARGV[2])
redis.call('HSET', waiting, ARGV[1], ARGV[3])
for _, counter in ipairs(cjson.decode(ARGV[4])) do
    local field, value, replace = unpack(counter)
    if replace then
        replace = tonumber(value) > tonumber(redis.call('HGET', totals, field) or 0)
    else
        -- A total of nanoseconds can pass 63 bits in a large fleet's life. It then starts again.
        replace = type(redis.pcall('HINCRBY', totals, field, value)) == 'table'
    end
    if replace then redis.call('HSET', totals, field, value) end
end
"""

COUNTS = f"""{_LEASE_PRELUDE}
local held = {{}}
for _, worker in ipairs(redis.call('ZRANGEBYSCORE', leases, '(' .. now, '+inf')) do
    table.insert(held, redis.call('HGET', waiting, worker) or '[]')
end
return {{redis.call('HGETALL', totals), held}}
"""

# ARGV: worker, text
PUT_METRICS = f"""{_PRELUDE}
redis.call('HSET', metrics, ARGV[1], ARGV[2])
"""

METRICS = f"""{_LEASE_PRELUDE}
local texts = {{}}
for _, worker in ipairs(redis.call('ZRANGEBYSCORE', leases, '(' .. now, '+inf')) do
    local text = redis.call('HGET', metrics, worker)
    if text then table.insert(texts, text) end
end
return texts
"""

# ARGV: key, text (none removes it), the stamp that the caller knows for it, revision, channel
PUT_ORDER = f"""{_PRELUDE}
local last = math.max(tonumber(redis.call('HGET', stamps, ARGV[1]) or 0), tonumber(ARGV[3]))
redis.call('HSET', stamps, ARGV[1], math.max(now, last + 1))
if ARGV[2] == '' then redis.call('HDEL', orders, ARGV[1]) else redis.call('HSET', orders, ARGV[1], ARGV[2]) end
redis.call('SET', orders_revision, ARGV[4])
redis.call('PUBLISH', ARGV[5], '')
"""

# Gives the orders and their stamps. One of release 0.1.0 gets a stamp, so that its removal can be told from a loss.
READ_ORDERS = f"""{_PRELUDE}
for _, key in ipairs(redis.call('HKEYS', orders)) do
    if redis.call('HEXISTS', stamps, key) == 0 then redis.pcall('HSET', stamps, key, 0) end
end
return {{redis.call('HGETALL', orders), redis.call('HGETALL', stamps)}}
"""

# ARGV: a JSON map of each key's stamp and text, revision, channel. What Redis has stands, unless it is older.
RESTORE_ORDERS = f"""{_PRELUDE}
for key, order in pairs(cjson.decode(ARGV[1])) do
    local stored = redis.call('HGET', stamps, key) or redis.call('HEXISTS', orders, key) - 1
    if order[1] > tonumber(stored) then
        redis.call('HSET', stamps, key, order[1])
        if order[2] == '' then redis.call('HDEL', orders, key) else redis.call('HSET', orders, key, order[2]) end
    end
end
redis.call('SET', orders_revision, ARGV[2])
redis.call('PUBLISH', ARGV[3], '')
"""

# KEYS: the role. ARGV: holder, time in ms
CLAIM = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""

# KEYS: the files. ARGV: their first piece, if any. In one step, so that a small entry is never seen missing.
PUT_FIRST_PIECE = """
redis.call('UNLINK', KEYS[1])
if ARGV[1] ~= '' then redis.call('HSET', KEYS[1], '0', ARGV[1]) end
"""

# KEYS: the list. ARGV: text, how many entries to keep
APPEND = """
redis.call('RPUSH', KEYS[1], ARGV[1])
redis.call('LTRIM', KEYS[1], -ARGV[2], -1)
"""


def audit_key(kind: str) -> str:
    return f"{{inferbus:v{FORMAT}}}:audit:{kind}"


def files_key(key: str) -> str:
    return f"{{inferbus:v{FORMAT}}}:files:{key}"


def role_key(role: str) -> str:
    return f"{{inferbus:v{FORMAT}}}:role:{role}"
