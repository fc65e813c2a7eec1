-- Leasing plain jobs.

local STATE_AT, PLACE_AT = 4, 29

local function leaves_claim_plain(packed)
  if packed == WATCHED then return true end
  if only_seat(packed) == PASSED then return not has_limits('group') end
  local extra = cmsgpack.unpack(packed)
  if extra.group_seat and (extra.group_seat ~= PASSED or has_limits('group')) then return false end
  return not (extra.task_seat or extra.losses or extra.parent_count)
end

-- Up to `limit` ids from the ready indexes of these queues, one from each in turn.
local function ids_in_turn(queues, limit)
  local ids, count, depth = {}, 0, 0
  while queues[1] and count < limit do
    local share, heads, deeper = math.ceil((limit - count) / #queues), {}, {}
    local first, last = digits(depth), digits(depth + share - 1)
    for turn = 1, math.min(#queues, limit - count) do
      heads[turn] = run('ZRANGE', index_key(queues[turn].name, WAITING), first, last)
    end
    for turn = 1, #queues do
      if not heads[turn] or heads[turn][share] then deeper[#deeper + 1] = queues[turn] end
    end
    for rank = 1, share do
      for turn = 1, #heads do
        local member = heads[turn][rank]
        if member and count < limit then ids[count + 1], count = member:sub(9), count + 1 end
      end
    end
    queues, depth = deeper, depth + share
  end
  return ids
end

-- Returns the jobs as `describe` does.
function plain.lease(queues, claim)
  for turn = 1, #queues do
    if queues[turn].limits ~= NONE then return end
  end
  local ids = ids_in_turn(queues, claim.limit)
  if not ids[1] then return { NONE, NONE, NONE } end
  local found = run('HMGET', 'jobs', unpack(ids))
  local status = struct.pack('>c3Bddd', RECORD_OPENING, ACTIVE, claim.token, 0, now)
  local records, leases, deadline, bytes = {}, {}, digits(claim.deadline), 0
  local last_spec, members, is_leased = nil, nil, {}
  for position = 1, #ids do
    local id, record = ids[position], found[position]
    if not record or record:byte(STATE_AT) ~= WAITING or is_leased[id] then return remember(ids, found) end
    is_leased[id] = true
    local spec, outside, extra = plain_spec(record, OUTSIDE_AT, last_spec)
    bytes = bytes + #record + outside
    if (bytes > MAX_BATCH_BYTES and position > 1) or (extra ~= ABSENT and not leaves_claim_plain(extra)) then
      return remember(ids, found)
    end
    if spec ~= last_spec then
      if claim.unbuffered[spec.name] or (call.has_limits and task_limits(spec.name)) then
        return remember(ids, found)
      end
      last_spec, members = spec, leases[spec.queue] or {}
      leases[spec.queue] = members
    end
    local filed = #members
    records[2 * position - 1] = id
    records[2 * position] = status .. record:sub(PLACE_AT)
    members[filed + 1] = deadline
    members[filed + 2] = id
  end

  run('HSET', 'jobs', unpack(records))
  for queue, leased in pairs(leases) do
    run('ZREMRANGEBYRANK', index_key(queue.name, WAITING), '0', digits(#leased / 2 - 1))
    run('ZADD', index_key(queue.name, ACTIVE), unpack(leased))
    remind(queue, claim.deadline)
  end
  return { ids, found, NONE }
end
