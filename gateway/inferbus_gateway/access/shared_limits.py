"""The buckets and slots that gateways share, in Redis and on its clock. One script settles them all at once."""

import json
import secrets
from collections.abc import Sequence

from inferbus.registry.base import ScriptRunner
from inferbus_gateway.access.allowances import SlotAsk, TokenAsk
from inferbus_gateway.access.key_store import PREFIX

SLOT_LEASE_S = 5  # then a gateway that has died holds none

# KEYS: the buckets, the slots, and one that never exists. ARGV: the gateway, and the two lists of asks as JSON.
_EXCHANGE = f"""
redis.call('SET', KEYS[#KEYS], '', 'XX') -- stores nothing, but fails if Redis refuses writes, even with no asks
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local buckets, grants, holdings = cjson.decode(ARGV[2]), {{}}, {{}}
for i, ask in ipairs(buckets) do
    local rate, burst, least, most = unpack(ask)
    local stored = redis.call('HMGET', KEYS[i], 'level', 'at')
    local level = math.min(burst, (stored[1] or burst) + math.max(now - (stored[2] or now), 0) * rate)
    local granted = 0
    if most < 0 then
        level = math.min(burst, level - most)
    elseif level >= math.min(least, burst) then
        granted = math.max(least, math.min(most, math.floor(level)))
        level = level - granted
    end
    redis.call('HSET', KEYS[i], 'level', string.format('%.6f', level), 'at', string.format('%.6f', now))
    redis.call('EXPIRE', KEYS[i], math.min(math.ceil((burst - level) / rate) + 1, 1e9))
    grants[i] = {{granted, string.format('%.6f', level)}}
end
for i, ask in ipairs(cjson.decode(ARGV[3])) do
    local key, free, used, most = KEYS[#buckets + i], unpack(ask)
    local stored = redis.call('HGETALL', key)
    for j = 1, #stored, 2 do
        local held, ends = unpack(cjson.decode(stored[j + 1]))
        if ends < now then
            redis.call('HDEL', key, stored[j])
        elseif stored[j] ~= ARGV[1] then
            free = free - held
        end
    end
    holdings[i] = math.max(math.min(most, free), 0)
    redis.call('HSET', key, ARGV[1], cjson.encode({{math.max(holdings[i], used), now + {SLOT_LEASE_S}}}))
    redis.call('EXPIRE', key, {SLOT_LEASE_S})
end
return {{grants, holdings}}
"""


class SharedLimits:
    def __init__(self, registry: ScriptRunner) -> None:
        self._registry = registry
        self._gateway = secrets.token_hex(8)

    async def exchange(
        self, tokens: Sequence[TokenAsk], slots: Sequence[SlotAsk]
    ) -> tuple[list[tuple[int, float]], list[int]]:
        """Gives the tokens granted and those left in each bucket, and the slots that may be held."""
        keys = [f"{PREFIX}:bucket:{ask.name}" for ask in tokens] + [f"{PREFIX}:slots:{ask.name}" for ask in slots]
        asks = (json.dumps([ask[1:] for ask in each]) for each in (tokens, slots))
        grants, holdings = await self._registry.run(_EXCHANGE, self._gateway, *asks, keys=[*keys, f"{PREFIX}:none"])
        return [(granted, float(level)) for granted, level in grants], holdings
