-- Adding plain jobs. The arguments are those of the verbs that these stand in for.

local BEFORE_PLACE = { -- a new record has no token and no times
  [WAITING] = RECORD_OPENING .. '\1\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0',
  [BLOCKED] = RECORD_OPENING .. '\3\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0',
}

-- One job needs no lists, and one command both checks its id and stores it.
function plain.add_one(stamp, head, id, payload)
  local spec, outside, extra = plain_spec(head, 1)
  if not spec or (extra ~= ABSENT and extra ~= WATCHED) or call.has_marks then return end
  if outside > 0 then payloads.require_staged({ payload }) end
  local queue, place = spec.queue, last_place()
  local record = BEFORE_PLACE[WAITING] .. struct.pack('>ddd', place, stamp, now) .. head
    .. struct.pack('>I4', #payload) .. payload .. NO_RESULT
  if run('HSETNX', 'jobs', id, record) == 0 then return end
  if outside > 0 then payloads.keep_staged(payload) end
  run('ZADD', index_key(queue.name, WAITING), spec.rank, struct.pack('>d', place) .. id)
  queue.has_work, queue.reminder = true, NEVER
  return true
end

-- Returns the batch as lists, and each run of jobs with what they share.
local function read_batch(args)
  local runs, ids, staged, keyed, is_taken, count, last_spec = {}, {}, {}, {}, {}, 0, nil
  for head, first, last in runs_in(args, 2) do
    local spec, outside, extra = plain_spec(head, 1, last_spec)
    if not spec then return end
    local tie, value
    if extra ~= ABSENT then
      tie, value = only_tie(extra)
      if tie == 'group_key' then
        expect_field(groups_of(spec.queue).counts, value)
      elseif tie ~= 'unique' or value[2] >= DEBOUNCE then
        return
      end
    end
    runs[#runs + 1], last_spec = { head, first, last, spec, extra, tie == 'group_key' and value }, spec
    for at = first, last, 2 do
      local id = args[at]
      if is_taken[id] then return end
      count = count + 1
      ids[count], is_taken[id] = id, true
      if outside > 0 then staged[#staged + 1] = args[at + 1] end
      if tie == 'unique' then keyed[#keyed + 1] = sketch(id, spec, value) end
    end
  end
  return runs, ids, staged, keyed
end

local function are_ids_free(ids)
  local stored = run('HMGET', 'jobs', unpack(ids))
  for position = 1, #stored do
    if stored[position] then return false end
  end
  return true
end

local function are_keys_free(sketches)
  local is_wanted = {}
  for _, job in ipairs(sketches) do
    if is_wanted[job.field] or read_hold(job.field) then return false end
    is_wanted[job.field] = true
  end
  return true
end

-- A head whose `extra` has a seat after its group key.
local function seated(head, spec, extra, seat)
  local length_at = 11 + #spec.packed
  return head:sub(1, length_at - 1) .. struct.pack('>I4', #extra + #BEFORE_SEAT + 1) .. BEFORE_KEY
    .. extra:sub(#BEFORE_KEY + 1) .. BEFORE_SEAT .. string.char(seat) .. head:sub(length_at + 4 + #extra)
end

local function store_runs(runs, args, stamp)
  local after_place, records, count = struct.pack('>dd', stamp, now), {}, 0
  local pack, length, length_field = struct.pack, nil, nil
  for position = 1, #runs do
    local given_head, first, last, spec, extra, group_key = unpack(runs[position])
    local queue, head, state, score, members = spec.queue, given_head, WAITING, spec.rank, nil
    for at = first, last, 2 do
      local id, payload = args[at], args[at + 1]
      if group_key then
        local seat = join(group_line(queue, group_key), id)
        head, members = seated(given_head, spec, extra, seat), nil
        if seat == IN_LINE then state, score = BLOCKED, '0' end
      end
      if not members then
        members = index_of(queue, state).added
        queue.has_work, queue.reminder = queue.has_work or state == WAITING, NEVER
      end
      if #payload ~= length then length, length_field = #payload, pack('>I4', #payload) end
      local sequence, filed = call.sequence + 1, #members
      local place = pack('>d', MIDDLE + sequence)
      call.sequence, count = sequence, count + 2
      records[count - 1] = id
      records[count] = BEFORE_PLACE[state] .. place .. after_place .. head .. length_field .. payload .. NO_RESULT
      members[filed + 1] = score
      members[filed + 2] = place .. id
    end
  end
  run('HSET', 'jobs', unpack(records))
  write_indexes()
end

function plain.add(args, stamp)
  if call.has_marks then return end
  local runs, ids, staged, keyed = read_batch(args)
  if not (runs and ids[1] and #ids <= MAX_BATCH_JOBS) then return end
  if not (are_ids_free(ids) and are_keys_free(keyed)) then return end
  payloads.require_staged(staged)

  for _, name in ipairs(staged) do payloads.keep_staged(name) end
  for _, job in ipairs(keyed) do take_key(job, nil, job.field) end
  store_runs(runs, args, stamp)
  return true
end
