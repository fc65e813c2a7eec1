-- A shortcut for the commonest batch: jobs of one queue with no limits, which have nothing in `extra`, are
-- added, leased and completed by splicing their records, at half the cost of decoding them. Each function
-- looks at the whole batch first, and returns nothing, having written nothing, if it needs the full moves.

local COMPLETE = 0
local STATE_AT, STARTED_AT, PLACE_AT, OUTSIDE_AT = 4, 21, 29, 53 -- where these fields begin in a record
local ZERO = '\0\0\0\0\0\0\0\0'
local NEWLY_WAITING = RECORD_OPENING .. '\1' .. ZERO .. ZERO .. ZERO -- all that comes before the place

-- Returns a record's spec, `outside` and whether it has an `extra`, if its queue is plain and that is harmless.
local function plain_spec(record, outside_at, previous, is_harmless)
  local outside, packed, extra = struct.unpack('>I4xI4c0xI4c0', record, outside_at)
  if extra ~= ABSENT and not (is_harmless and is_harmless(cmsgpack.unpack(extra))) then return nil end
  local spec = previous
  if not (spec and spec.packed == packed) then
    spec = spec_from(packed)
    if spec.queue.limits ~= NONE or (previous and previous.queue ~= spec.queue) then return nil end
  end
  return spec, outside, extra ~= ABSENT
end

local function leaves_claim_plain(extra)
  if extra.group_seat and (extra.group_seat ~= PASSED or has_limits('group')) then return false end
  return not (extra.task_seat or extra.losses or extra.parent_count)
end

local function is_only_watched(extra)
  return extra.is_watched and not next(extra, next(extra))
end

local function payload_name(record, outside_at)
  return (select(4, struct.unpack('>xxxxxI4c0xI4c0xI4c0xI4c0', record, outside_at)))
end

-- The arguments are those of `verbs.add`, with no swaps.
function plain.add(args, stamp)
  local count = #args / 2 - 1
  if count > MAX_BATCH_JOBS or count == 0 or call.has_marks then return end
  local after_place = struct.pack('>dd', stamp, now)
  local ids, is_taken, records, members, staged, spec, score = {}, {}, {}, {}, {}
  for position = 1, count do
    local id, body = args[2 * position + 1], args[2 * position + 2]
    local next_spec, outside = plain_spec(body, 1, spec)
    if not next_spec or is_taken[id] then return end
    if next_spec ~= spec then spec, score = next_spec, digits(-next_spec.priority) end
    if outside > 0 then staged[#staged + 1] = payload_name(body, 1) end
    local place = struct.pack('>d', MIDDLE + call.sequence + position)
    ids[position], is_taken[id] = id, true
    records[2 * position - 1], records[2 * position] = id, NEWLY_WAITING .. place .. after_place .. body
    members[2 * position - 1], members[2 * position] = score, place .. id
  end
  local stored = run('HMGET', 'jobs', unpack(ids))
  for position = 1, count do
    if stored[position] then return end
  end
  require_staged(staged)

  for _, name in ipairs(staged) do keep_staged(name) end
  run_on_all('HSET', 'jobs', records)
  run_on_all('ZADD', index_key(spec.queue.name, WAITING), members)
  call.sequence, spec.queue.has_work = call.sequence + count, true
  remind(spec.queue, NEVER)
  return true
end

-- Returns the jobs as `describe` does.
function plain.lease(queue, claim)
  if queue.limits ~= NONE or claim.limit < 1 then return end
  local ready = index_key(queue.name, WAITING)
  local ids = ids_in(run('ZRANGE', ready, '0', digits(claim.limit - 1)), WAITING)
  if not ids[1] then return { NONE, NONE, NONE } end
  local found = run('HMGET', 'jobs', unpack(ids))
  local status = struct.pack('>c3Bddd', RECORD_OPENING, ACTIVE, claim.token, 0, now)
  local records, members, deadline, bytes, spec = {}, {}, digits(claim.deadline), 0
  for position = 1, #ids do
    local id, record = ids[position], found[position]
    local next_spec, outside = plain_spec(record, OUTSIDE_AT, spec, leaves_claim_plain)
    if not next_spec then return remember(ids, found) end
    if next_spec ~= spec and (task_limits(next_spec.name) or claim.unbuffered[next_spec.name]) then
      return remember(ids, found)
    end
    spec, bytes = next_spec, bytes + #record + outside
    if bytes > MAX_BATCH_BYTES then return remember(ids, found) end
    records[2 * position - 1], records[2 * position] = id, status .. record:sub(PLACE_AT)
    members[2 * position - 1], members[2 * position] = deadline, id
  end

  run('ZREMRANGEBYRANK', ready, '0', digits(#ids - 1))
  run_on_all('HSET', 'jobs', records)
  run_on_all('ZADD', index_key(queue.name, ACTIVE), members)
  remind(queue, claim.deadline)
  return { ids, found, NONE }
end

-- The arguments are those of `verbs.settle`.
function plain.complete(ids, args)
  local found = run('HMGET', 'jobs', unpack(ids))
  local status = struct.pack('>c3Bdd', RECORD_OPENING, COMPLETED, 0, now)
  local records, members, gone, dropped, is_settled, kept = {}, {}, {}, {}, {}, 0
  local watched, terms, token, verdict, spec, expiry = {}
  for position = 1, #ids do
    local id, record, result = ids[position], found[position], args[3 * position]
    if args[3 * position - 1] ~= terms then
      terms = args[3 * position - 1]
      token, verdict = struct.unpack(TERMS, terms)
    end
    if verdict ~= COMPLETE or not record or is_settled[id] then return remember(ids, found) end
    local state, holder = struct.unpack('>Bd', record, STATE_AT)
    local next_spec, outside, is_watched = plain_spec(record, OUTSIDE_AT, spec, is_only_watched)
    if not next_spec or state ~= ACTIVE or holder ~= token then return remember(ids, found) end
    if next_spec ~= spec then spec, expiry = next_spec, digits(later(next_spec.keep)) end
    is_settled[id] = true
    if outside > 0 then dropped[#dropped + 1] = payload_name(record, OUTSIDE_AT) end
    local is_staying = is_kept(spec, result)
    if is_staying then
      kept = kept + 2
      -- With no retries it has no result yet, which takes up the last byte.
      records[kept - 1], records[kept] = id, status .. record:sub(STARTED_AT, -2) .. result
      members[kept - 1], members[kept] = expiry, id
    else
      gone[#gone + 1] = id
    end
    if is_watched then watched[id] = is_staying and records[kept] end
  end

  local queue = spec.queue
  for _, name in ipairs(dropped) do run('DEL', 'payload:' .. name) end
  run_on_all('ZREM', index_key(queue.name, ACTIVE), ids)
  run_on_all('HDEL', 'jobs', gone)
  run_on_all('HSET', 'jobs', records)
  run_on_all('ZADD', index_key(queue.name, COMPLETED), members)
  for id, record in pairs(watched) do announce_job(id, record) end
  remind(queue, now) -- `tick` works out when the first of them expires
  return true
end
