-- The indexes of states. A call moves jobs in memory, and `flush` writes them all with one command a key.

local function index_key(queue_name, state)
  return STATE_NAMES[state] .. ':' .. queue_name
end

local function index_of(queue, state)
  queue.indexes = queue.indexes or {}
  local index = queue.indexes[state]
  if not index then
    index = { key = index_key(queue.name, state), added = {}, removed = {} }
    queue.indexes[state] = index
  end
  return index
end

-- Where jobs wait, equal scores are common, and the big-endian place before the id breaks the tie.
local function member_of(job)
  return job.state < ACTIVE and struct.pack('>dc0', job.place, job.id) or job.id
end

local function ids_in(members, state)
  if state >= ACTIVE then return members end
  local ids = {}
  for position = 1, #members do ids[position] = members[position]:sub(9) end
  return ids
end

local function unfile(job)
  if job.filing == FILED then
    local removed = index_of(job.spec.queue, job.state).removed
    removed[#removed + 1] = member_of(job)
  end
  job.filing = UNFILED
end

-- Puts a job in a state, and in that state's index.
local function move(job, state, score, place)
  local queue = job.spec.queue
  if queue.limits.has_events and state ~= job.state then
    logs.add_event(queue, STATE_NAMES[state], NO_RESULT, job.id, 0)
  end
  unfile(job)
  job.state, job.filing, job.place = state, score, place or job.place
  save(job)
end

-- Has `tick` look at a queue no later than `time`.
local function remind(queue, time)
  if time < (queue.reminder or math.huge) then queue.reminder = time end
end

local function write_records()
  local records, gone = {}, {}
  local index, spec, state, score, score_text -- of the job before, which the next one mostly shares
  for _, job in ipairs(call.changed) do
    if job.state == GONE then
      gone[#gone + 1] = job.id
    else
      job.record = encode(job)
      local count = #records
      records[count + 1], records[count + 2] = job.id, job.record
      if job.filing ~= FILED then
        if job.spec ~= spec or job.state ~= state or job.filing ~= score then
          spec, state, score, score_text = job.spec, job.state, job.filing, digits(job.filing)
          index = index_of(spec.queue, state).added
          remind(spec.queue, (state == WAITING or state == BLOCKED) and NEVER or score)
          spec.queue.has_work = spec.queue.has_work or state <= DELAYED
        end
        count = #index
        index[count + 1], index[count + 2] = score_text, member_of(job)
        job.filing = FILED
      end
    end
  end
  run_on_all('HDEL', 'jobs', gone)
  run_on_all('HSET', 'jobs', records)
  call.changed = {}
end

local function write_indexes()
  for _, queue in ipairs(call.queues) do
    for _, index in pairs(queue.indexes or NONE) do
      run_on_all('ZREM', index.key, index.removed)
      run_on_all('ZADD', index.key, index.added)
    end
    queue.indexes = nil
  end
end

-- Must come before any reading of an index whose jobs may have moved.
function flush()
  if not call.changed[1] then return end
  write_records()
  write_indexes()
end
