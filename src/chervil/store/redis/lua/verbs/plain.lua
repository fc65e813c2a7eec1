-- A shortcut for the commonest batch: jobs of queues with no limits, which have little or nothing in `extra`,
-- are added, leased and completed by splicing their records, at half the cost of decoding them. Each function
-- looks at the whole batch first, and returns nothing, having written nothing, if it needs the full moves.

local COMPLETE = 0
local STATE_AT, STARTED_AT, PLACE_AT, OUTSIDE_AT = 4, 21, 29, 53 -- where these fields begin in a record
local ZERO = '\0\0\0\0\0\0\0\0'
local NEWLY_WAITING = RECORD_OPENING .. '\1' .. ZERO .. ZERO .. ZERO -- all that comes before the place

-- Returns a record's spec, `outside` and `extra`, if its queue is plain and its `extra` is harmless.
local function plain_spec(record, outside_at, spec, is_harmless)
  -- Most records go on just as the one before did, and comparing is quicker than reading.
  if spec and spec.opening and record:find(spec.opening, outside_at, true) == outside_at then return spec, 0, NONE end
  local outside, packed, extra, options_at = struct.unpack('>I4xI4c0xI4c0', record, outside_at)
  if spec and spec.packed == packed then
    if outside == 0 and extra == ABSENT then spec.opening = record:sub(outside_at, options_at - 1) end
  else
    spec = spec_from(packed)
    if spec.queue.limits ~= NONE then return nil end
  end
  if extra == ABSENT then return spec, outside, NONE end
  extra = cmsgpack.unpack(extra)
  return is_harmless(extra) and spec, outside, extra
end

local function only_takes_key(extra)
  return extra.unique and extra.unique[2] < DEBOUNCE and not next(extra, (next(extra)))
end

local function leaves_claim_plain(extra)
  if extra.group_seat and (extra.group_seat ~= PASSED or has_limits('group')) then return false end
  return not (extra.task_seat or extra.losses or extra.parent_count)
end

local function leaves_ending_plain(extra)
  for field in pairs(extra) do
    if field ~= 'is_watched' and field ~= 'unique' then return false end
  end
  return true
end

local function payload_name(record, outside_at)
  return (select(4, struct.unpack('>xxxxxI4c0xI4c0xI4c0xI4c0', record, outside_at)))
end

-- These jobs have only an `id`, a `spec` and an `extra`. Returns the fields of their unique keys.
local function expect_keys(jobs)
  local fields, holds = {}, hash_named('unique')
  for position = 1, #jobs do
    fields[position] = unique_field(jobs[position])
    expect_field(holds, fields[position])
  end
  return fields
end

-- Takes all of these jobs' unique keys, or else none.
local function take_free_keys(jobs)
  local fields, is_wanted = expect_keys(jobs), {}
  for _, field in ipairs(fields) do
    if is_wanted[field] or read_hold(field) then return false end
    is_wanted[field] = true
  end
  for position, job in ipairs(jobs) do take_key(job, nil, fields[position]) end
  return true
end

-- The arguments are those of `verbs.add`, with no swaps.
function plain.add(args, stamp)
  local count = #args / 2 - 1
  if count > MAX_BATCH_JOBS or count == 0 or call.has_marks then return end
  local after_place, first_place = struct.pack('>dd', stamp, now), MIDDLE + call.sequence
  local ids, is_taken, records, members_by_queue, staged, keyed = {}, {}, {}, {}, {}, {}
  local spec, score, members
  for position = 1, count do
    local id, body = args[2 * position + 1], args[2 * position + 2]
    local next_spec, outside, extra = plain_spec(body, 1, spec, only_takes_key)
    if not next_spec or is_taken[id] then return end
    if next_spec ~= spec then
      spec, score, members = next_spec, digits(-next_spec.priority), members_by_queue[next_spec.queue] or {}
      members_by_queue[spec.queue] = members
    end
    if outside > 0 then staged[#staged + 1] = payload_name(body, 1) end
    if extra ~= NONE then keyed[#keyed + 1] = { id = id, spec = spec, extra = extra } end
    local place, last = struct.pack('>d', first_place + position), #members
    ids[position], is_taken[id] = id, true
    records[2 * position - 1], records[2 * position] = id, NEWLY_WAITING .. place .. after_place .. body
    members[last + 1], members[last + 2] = score, place .. id
  end
  local stored = run('HMGET', 'jobs', unpack(ids))
  for position = 1, count do
    if stored[position] then return end
  end
  if staged[1] then require_staged(staged) end
  if keyed[1] and not take_free_keys(keyed) then return end

  for position = 1, #staged do keep_staged(staged[position]) end
  run('HSET', 'jobs', unpack(records))
  for queue, added in pairs(members_by_queue) do
    run('ZADD', index_key(queue.name, WAITING), unpack(added))
    queue.has_work = true
    remind(queue, NEVER)
  end
  call.sequence = call.sequence + count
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
  run('HSET', 'jobs', unpack(records))
  run('ZADD', index_key(queue.name, ACTIVE), unpack(members))
  remind(queue, claim.deadline)
  return { ids, found, NONE }
end

-- The arguments are those of `verbs.settle`.
function plain.complete(ids, args)
  local found = run('HMGET', 'jobs', unpack(ids))
  local status = struct.pack('>c3Bdd', RECORD_OPENING, COMPLETED, 0, now)
  local records, members, gone, dropped, is_settled, kept = {}, {}, {}, {}, {}, 0
  local watched, keyed, terms, token, verdict, spec, expiry = {}, {}
  for position = 1, #ids do
    local id, record, result = ids[position], found[position], args[3 * position]
    if args[3 * position - 1] ~= terms then
      terms = args[3 * position - 1]
      token, verdict = struct.unpack(TERMS, terms)
    end
    if verdict ~= COMPLETE or not record or is_settled[id] then return remember(ids, found) end
    local state, holder = struct.unpack('>Bd', record, STATE_AT)
    local next_spec, outside, extra = plain_spec(record, OUTSIDE_AT, spec, leaves_ending_plain)
    if not next_spec or state ~= ACTIVE or holder ~= token then return remember(ids, found) end
    if next_spec ~= spec then
      if spec and spec.queue ~= next_spec.queue then return remember(ids, found) end
      spec, expiry = next_spec, digits(later(next_spec.keep))
    end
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
    if extra ~= NONE then
      if extra.is_watched then watched[id] = is_staying and records[kept] end
      if extra.unique then keyed[#keyed + 1] = { id = id, spec = spec, extra = extra } end
    end
  end

  local queue = spec.queue
  for position = 1, #dropped do run('DEL', 'payload:' .. dropped[position]) end
  for position, field in ipairs(keyed[1] and expect_keys(keyed) or NONE) do free_key(keyed[position], field) end
  run_on_all('ZREM', index_key(queue.name, ACTIVE), ids)
  run_on_all('HDEL', 'jobs', gone)
  run_on_all('HSET', 'jobs', records)
  run_on_all('ZADD', index_key(queue.name, COMPLETED), members)
  for id, record in pairs(watched) do announce_job(id, record) end
  remind(queue, now) -- `tick` works out when the first of them expires
  return true
end
