-- Unique keys. A job's `extra.unique` is its key, mode and window.

local THROTTLE, DEBOUNCE, RERUN = 1, 2, 3

local function unique_field(job)
  return cmsgpack.pack({ job.spec.queue.name, job.extra.first_name or job.spec.name, job.extra.unique[1] })
end

local function read_hold(field)
  local hold = run('HGET', 'unique', field)
  if hold then return hold:sub(9), (struct.unpack('>d', hold)) end
end

-- The id of the job that holds this job's key, if any does.
local function key_holder(job)
  local holder, deadline = read_hold(unique_field(job))
  return holder and deadline > now and holder or nil
end

local function take_key(job, deadline)
  local field, mode, window = unique_field(job), job.extra.unique[2], job.extra.unique[3]
  deadline = deadline or window and mode < DEBOUNCE and later(window) or NEVER
  run('HSET', 'unique', field, struct.pack('>dc0', deadline, job.id))
  if mode == THROTTLE then run('ZADD', 'unique-expiry', digits(deadline), field) end
end

local function free_key(job)
  if job.extra.unique[2] == THROTTLE then return end
  local field = unique_field(job)
  if read_hold(field) == job.id then run('HDEL', 'unique', field) end
end

local function expire_keys(limit)
  local fields = due_members('unique-expiry', limit)
  for _, field in ipairs(fields) do
    local holder, deadline = read_hold(field)
    if holder and deadline <= now then run('HDEL', 'unique', field) end
  end
  run_on_all('ZREM', 'unique-expiry', fields)
  return #fields
end
