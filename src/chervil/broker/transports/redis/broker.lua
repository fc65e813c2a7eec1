-- Kombu's keys, which Celery's workers share with ours:
--   <queue>, <queue><sep><step>   lists of envelopes, one for each step of priority; taken from the right
--   unacked                       hash: tag -> [envelope, exchange, routing key]
--   unacked_index                 sorted set: tag -> when it was last known to be held
-- And ours, which Celery ignores:
--   chervil.leases                sorted set: tag -> when its holder counts as dead
--   chervil.parked                sorted set: tag -> when it is due
--   chervil.sweep                 hash: when the last sweep was, and which leases one may take back
--   chervil.sent.<sender>         the last call of a sender that arrived, for a short while
--
-- A tag of ours is chervil:<token>:<number>:<length of the queue's name>:<queue><rest of its list's key>.
-- A parked message stays in `unacked`, dated so that a Celery worker would restore it when it is due.

local verb, prefix, unacked, index = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local leases, parked, sweeps = prefix .. 'chervil.leases', prefix .. 'chervil.parked', prefix .. 'chervil.sweep'
local FIRST, MOST, MOST_BYTES, LISTS_A_LOOK, RETRY_SECONDS = 5, 1000, 4 * 2 ^ 20, 16, 5
local LOSSES = '^{"chervil_losses":(%d+),'

local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

-- A list's key may be denied, or hold something else. That must not break off the work on the others.
local function try(...)
  local reply = redis.pcall(...)
  return not (type(reply) == 'table' and reply.err) and reply
end

local function entry_ending(queue)
  return ',"",' .. cjson.encode(queue) .. ']'
end

-- The count goes first in the envelope, so that the rest is never decoded here.
local function with_losses(envelope, losses)
  if losses == 0 or envelope:byte(1) ~= 123 then return envelope end
  local _, last = envelope:find(LOSSES)
  return '{"chervil_losses":' .. losses .. ',' .. envelope:sub((last or 1) + 1)
end

local function forget(tags)
  redis.call('HDEL', unacked, unpack(tags))
  redis.call('ZREM', index, unpack(tags))
  redis.call('ZREM', leases, unpack(tags))
end

-- Puts a message back at the head of its list. `count` gives its new losses from its old.
local function restore(tag, count)
  local entry = redis.call('HGET', unacked, tag)
  local length, list = tag:match('^chervil:%d+:%d+:(%d+):(.*)$')
  redis.call('ZREM', parked, tag)
  if entry then
    local envelope = entry:sub(2, -#entry_ending(list:sub(1, length)) - 1)
    if count then envelope = with_losses(envelope, count(tonumber(envelope:match(LOSSES)) or 0)) end
    if not try('RPUSH', prefix .. list, envelope) then
      redis.call('ZREM', leases, tag)
      redis.call('ZADD', parked, now + RETRY_SECONDS, tag)
      return
    end
  end
  forget({ tag })
end

local function restore_overdue(set, count, before)
  local tags = redis.call('ZRANGEBYSCORE', set, '-inf', before or now, 'LIMIT', 0, MOST)
  for i = #tags, 1, -1 do restore(tags[i], count) end
  return #tags
end

local verbs = {}

-- token, is_resend, limit, lease, number of queues, the queues, then the ending of each step's key.
-- Returns the milliseconds until another fetch is due, or -1, then a tag and an envelope for each message.
function verbs.fetch()
  local stem, left, queues = 'chervil:' .. ARGV[5] .. ':', tonumber(ARGV[7]), tonumber(ARGV[9])
  if ARGV[6] == '1' then -- the reply to the first try was lost
    for _, tag in ipairs(redis.call('ZRANGE', leases, 0, -1)) do
      if tag:sub(1, #stem) == stem then restore(tag) end
    end
  end
  restore_overdue(parked)
  local reply, entries, fresh, leased, count, bytes = { -1 }, {}, {}, {}, 0, 0
  local seen_at, deadline = tostring(now), tostring(now + ARGV[8])
  local function take(queue, list)
    local place, ending, run = ':' .. #queue .. ':' .. list, entry_ending(queue), 1
    while left > 0 and bytes < MOST_BYTES do
      local envelopes = try('RPOP', prefix .. list, math.min(run, left))
      if not envelopes then return end
      for _, envelope in ipairs(envelopes) do
        count, left, bytes = count + 1, left - 1, bytes + #envelope
        local tag, at = stem .. count .. place, 2 * count
        entries[at - 1], entries[at] = tag, '[' .. envelope .. ending
        fresh[at - 1], fresh[at], leased[at - 1], leased[at] = seen_at, tag, deadline, tag
        reply[at], reply[at + 1] = tag, envelope
      end
      run = math.ceil(math.min(8 * run, (MOST_BYTES - bytes) * count / (bytes + 1)))
    end
  end
  -- Most lists are empty, and one command can say so of many.
  for step = 10 + queues, #ARGV do
    for first = 10, 9 + queues, LISTS_A_LOOK do
      if left == 0 then break end
      local last, keys = math.min(first + LISTS_A_LOOK - 1, 9 + queues), {}
      for position = first, last do keys[#keys + 1] = prefix .. ARGV[position] .. ARGV[step] end
      if redis.call('EXISTS', unpack(keys)) > 0 then
        for position = first, last do take(ARGV[position], ARGV[position] .. ARGV[step]) end
      end
    end
  end
  if count > 0 then
    redis.call('HSET', unacked, unpack(entries))
    redis.call('ZADD', index, unpack(fresh))
    redis.call('ZADD', leases, unpack(leased))
  end
  local due_at = redis.call('ZRANGE', parked, 0, 0, 'WITHSCORES')[2]
  if due_at then reply[1] = math.max(math.ceil((due_at - now) * 1000), 0) end
  if bytes >= MOST_BYTES then reply[1] = 0 end
  return reply
end

-- tags
function verbs.acknowledge()
  forget({ unpack(ARGV, FIRST) })
end

-- Celery's visibility timeout, then a tag, a delay and a count of losses for each message.
function verbs.hand_back()
  for i = #ARGV - 2, FIRST + 1, -3 do
    local tag, delay = ARGV[i], tonumber(ARGV[i + 1])
    if redis.call('ZREM', leases, tag) == 1 then
      if delay > 0 then
        redis.call('ZADD', parked, now + delay, tag)
        redis.call('ZADD', index, 'XX', now + delay - ARGV[FIRST], tag)
      else
        restore(tag, function() return tonumber(ARGV[i + 2]) end)
      end
    end
  end
end

-- lease, then tags. Returns those that are no longer held.
function verbs.renew()
  local lost = {}
  for i = FIRST + 1, #ARGV do
    local tag = ARGV[i]
    if redis.call('HEXISTS', unacked, tag) == 0 then
      lost[#lost + 1] = tag
    elseif redis.call('ZREM', leases, tag) == 1 then -- a removal first, which a full Redis allows
      redis.call('ZADD', leases, now + ARGV[FIRST], tag)
      redis.call('ZADD', index, now, tag)
    end
  end
  return lost
end

-- Returns the tags whose leases have run out.
function verbs.lapsed()
  return redis.call('ZRANGEBYSCORE', leases, '-inf', now, 'LIMIT', 0, MOST)
end

-- lease, Celery's visibility timeout, then the keys of lists of dead letters.
-- Returns the tags and entries that Celery's workers have held for too long.
function verbs.sweep()
  local lease = tonumber(ARGV[FIRST])
  local last, from, since, excused = unpack(redis.call('HMGET', sweeps, 'last', 'from', 'since', 'excused'))
  redis.call('DEL', sweeps)
  -- After a silence it may be Redis that was away, so holders get a lease in which to show themselves.
  -- They get it once: with workers that come and go, every sweep follows a silence.
  if since and now >= since + lease then excused, since = since, false end
  if not last or now - last > lease / 2 then from, since = now + lease, since or now end
  redis.call('HSET', sweeps, 'last', now, 'from', from, 'excused', excused or 0)
  if since then redis.call('HSET', sweeps, 'since', since) end
  if redis.call('EXISTS', leases) == 0 then redis.call('EXPIRE', sweeps, math.ceil(lease)) end
  restore_overdue(parked)
  restore_overdue(leases, function(losses) return losses + 1 end, now >= tonumber(from) and now or excused or 0)
  for i = FIRST + 2, #ARGV do
    for _ = 1, MOST do
      local expires_at = (try('LINDEX', ARGV[i], -1) or ''):match('"chervil_expires_at":(%d+)')
      if not expires_at or tonumber(expires_at) > now then break end
      redis.call('RPOP', ARGV[i])
    end
  end
  local theirs = {}
  for _, tag in ipairs(redis.call('ZRANGEBYSCORE', index, '-inf', now - ARGV[FIRST + 1], 'LIMIT', 0, 100)) do
    if tag:sub(1, 8) ~= 'chervil:' then
      theirs[#theirs + 1] = { tag, redis.call('HGET', unacked, tag) }
    end
  end
  return theirs
end

-- One of Celery's tags, its envelope, then the keys of the lists that it goes back to.
function verbs.restore_theirs()
  redis.call('ZREM', index, ARGV[FIRST])
  if redis.call('HDEL', unacked, ARGV[FIRST]) == 1 then
    for i = FIRST + 2, #ARGV do redis.call('RPUSH', ARGV[i], ARGV[FIRST + 1]) end
  end
end

return verbs[verb]()
