-- A shortcut for the commonest batch: jobs of queues with no limits, which have little or nothing in `extra`,
-- are added, leased and completed by splicing their records, at half the cost of decoding them. Each function
-- looks at the whole batch first, and returns nothing, having written nothing, if it needs the full moves.

local COMPLETE = 0
local STATE_AT, STARTED_AT, PLACE_AT, OUTSIDE_AT = 4, 21, 29, 53 -- where these fields begin in a record
local ENDS_PLAINLY = { is_watched = true, unique = true, group_key = true, group_seat = true }
local ZERO = '\0\0\0\0\0\0\0\0'
local BEFORE_PLACE = { -- of a new record
  [WAITING] = RECORD_OPENING .. '\1' .. ZERO .. ZERO .. ZERO,
  [BLOCKED] = RECORD_OPENING .. '\3' .. ZERO .. ZERO .. ZERO,
}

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
  if not is_harmless then return nil end
  extra = cmsgpack.unpack(extra)
  return is_harmless(extra) and spec, outside, extra
end

local function with_extra(record, outside_at, spec, extra)
  local length_at, packed = outside_at + 10 + #spec.packed, cmsgpack.pack(extra)
  local options_at = length_at + 4 + struct.unpack('>I4', record, length_at)
  return record:sub(1, length_at - 1) .. struct.pack('>I4', #packed) .. packed .. record:sub(options_at)
end

local function has_one_key(extra)
  local field, value = next(extra)
  return not next(extra, field) and (field == 'group_key' or (field == 'unique' and value[2] < DEBOUNCE))
end

local function leaves_claim_plain(extra)
  if extra.group_seat and (extra.group_seat ~= PASSED or has_limits('group')) then return false end
  return not (extra.task_seat or extra.losses or extra.parent_count)
end

local function leaves_ending_plain(extra)
  for field in pairs(extra) do
    if not ENDS_PLAINLY[field] then return false end
  end
  return true
end

local function payload_name(record, outside_at)
  return (select(4, struct.unpack('>xxxxxI4c0xI4c0xI4c0xI4c0', record, outside_at)))
end

-- A sketch stands in for a job with an `extra`, and is enough for the moves of lines and unique keys.
local function sketch(id, spec, extra)
  local job = { id = id, spec = spec, extra = extra, field = false }
  job.field = expect_ties(job)
  return job
end

local function are_keys_free(sketches)
  local is_wanted = {}
  for _, job in pairs(sketches) do
    if job.field then
      if is_wanted[job.field] or read_hold(job.field) then return false end
      is_wanted[job.field] = true
    end
  end
  return true
end

local function store_new(args, ids, specs, sketches, stamp)
  local after_place, first_place, records = struct.pack('>dd', stamp, now), MIDDLE + call.sequence, {}
  call.sequence = call.sequence + #ids
  local spec, state, score, members -- of the job before
  for position = 1, #ids do
    local id, body, job, next_state = ids[position], args[2 * position + 2], sketches[position], WAITING
    if job and job.field then
      take_key(job, nil, job.field)
    elseif job then
      if not pass(group_line(job.spec.queue, job.extra.group_key), job) then next_state = BLOCKED end
      body = with_extra(body, 1, job.spec, job.extra)
    end
    if specs[position] ~= spec or next_state ~= state then
      spec, state = specs[position], next_state
      score, members = digits(state == WAITING and -spec.priority or 0), index_of(spec.queue, state).added
      spec.queue.has_work = spec.queue.has_work or state == WAITING
      remind(spec.queue, NEVER)
    end
    local place, last = struct.pack('>d', first_place + position), #members
    records[2 * position - 1], records[2 * position] = id, BEFORE_PLACE[state] .. place .. after_place .. body
    members[last + 1], members[last + 2] = score, place .. id
  end
  run('HSET', 'jobs', unpack(records))
  write_indexes()
end

-- A short job with no `extra` needs no lists, and one command both checks its id and stores it.
local function add_alone(id, body, stamp)
  local spec, outside = plain_spec(body, 1)
  if not spec or outside > 0 then return end
  local place = struct.pack('>d', last_place())
  local record = BEFORE_PLACE[WAITING] .. place .. struct.pack('>dd', stamp, now) .. body
  if run('HSETNX', 'jobs', id, record) == 0 then return end
  run('ZADD', index_key(spec.queue.name, WAITING), digits(-spec.priority), place .. id)
  spec.queue.has_work, spec.queue.reminder = true, NEVER
  return true
end

-- The arguments are those of `verbs.add`, with no swaps.
function plain.add(args, stamp)
  local count = #args / 2 - 1
  if count > MAX_BATCH_JOBS or count == 0 or call.has_marks then return end
  if count == 1 and add_alone(args[3], args[4], stamp) then return true end
  local ids, is_taken, specs, sketches, staged = {}, {}, {}, {}, {}
  for position = 1, count do
    local id, body = args[2 * position + 1], args[2 * position + 2]
    local spec, outside, extra = plain_spec(body, 1, specs[position - 1], has_one_key)
    if not spec or is_taken[id] then return end
    ids[position], is_taken[id], specs[position] = id, true, spec
    if outside > 0 then staged[#staged + 1] = payload_name(body, 1) end
    if extra ~= NONE then sketches[position] = sketch(id, spec, extra) end
  end
  local stored = run('HMGET', 'jobs', unpack(ids))
  for position = 1, count do
    if stored[position] then return end
  end
  if call.hashes and not are_keys_free(sketches) then return end
  if staged[1] then require_staged(staged) end

  for position = 1, #staged do keep_staged(staged[position]) end
  store_new(args, ids, specs, sketches, stamp)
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
  local records, gone, dropped, is_settled, watched, sketches, by_queue = {}, {}, {}, {}, {}, {}, {}
  local terms, token, verdict, spec, expiry, moved -- of the outcome before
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
      spec, expiry = next_spec, digits(later(next_spec.keep))
      moved = by_queue[spec.queue] or { ids = {}, members = {} }
      by_queue[spec.queue] = moved
    end
    is_settled[id], moved.ids[#moved.ids + 1] = true, id
    if outside > 0 then dropped[#dropped + 1] = payload_name(record, OUTSIDE_AT) end
    local is_staying = is_kept(spec, result)
    if is_staying and extra.group_seat then
      record = with_extra(record, OUTSIDE_AT, spec, { group_key = extra.group_key, unique = extra.unique })
    end
    if is_staying then
      local last, members = #records, moved.members
      -- With no retries it has no result yet, which takes up the last byte.
      records[last + 1], records[last + 2] = id, status .. record:sub(STARTED_AT, -2) .. result
      last = #members
      members[last + 1], members[last + 2] = expiry, id
    else
      gone[#gone + 1] = id
    end
    if extra ~= NONE then
      if extra.is_watched then watched[id] = is_staying and records[#records] end
      sketches[#sketches + 1] = sketch(id, spec, extra)
    end
  end

  for position = 1, #dropped do run('DEL', 'payload:' .. dropped[position]) end
  for position = 1, #sketches do
    local job = sketches[position]
    leave_group_line(job)
    if job.field then free_key(job, job.field) end
  end
  run_on_all('HDEL', 'jobs', gone)
  run_on_all('HSET', 'jobs', records)
  for queue, moved in pairs(by_queue) do
    run_on_all('ZREM', index_key(queue.name, ACTIVE), moved.ids)
    run_on_all('ZADD', index_key(queue.name, COMPLETED), moved.members)
    remind(queue, now) -- `tick` works out when the first of them expires
  end
  for id, record in pairs(watched) do announce_job(id, record) end
  return true
end
