-- Unique keys. A job's `extra.unique` is its key, mode and window.

local THROTTLE, DEBOUNCE, RERUN = 1, 2, 3

local function unique_field(job)
  local spec, extra = job.spec, job.extra
  if extra.first_name then return scope_of(spec.queue.name, extra.first_name) .. extra.unique[1] end
  spec.scope = spec.scope or scope_of(spec.queue.name, spec.name)
  return spec.scope .. extra.unique[1]
end

local function read_lock(field)
  local lock = read_field(hash_named('unique'), field)
  if lock then return lock:sub(9), (struct.unpack('>d', lock)) end
end

-- The id of the job that holds this job's key, if any does.
local function key_holder(job)
  local field = unique_field(job)
  local holder, deadline = read_lock(field)
  if not holder or deadline <= now then return nil end
  -- Only a throttle outlasts its holder's record.
  if call.jobs[holder] or run('HEXISTS', 'jobs', holder) == 1 then return holder end
  if deadline < NEVER and (job.extra.unique[2] == THROTTLE or run('ZSCORE', 'unique-expiry', field)) then
    return holder
  end
  damage.note('holder', holder)
  write_field(hash_named('unique'), field, false)
end

local function take_key(job, deadline, field)
  local mode, window = job.extra.unique[2], job.extra.unique[3]
  field = field or unique_field(job)
  deadline = deadline or window and mode < DEBOUNCE and later(window) or NEVER
  write_field(hash_named('unique'), field, struct.pack('>dc0', deadline, job.id))
  if mode == THROTTLE then run('ZADD', 'unique-expiry', digits(deadline), field) end
end

local function free_key(job, field)
  if job.extra.unique[2] == THROTTLE then return end
  if read_lock(field) == job.id then write_field(hash_named('unique'), field, false) end
end

local function expire_keys(limit)
  local fields = due_members('unique-expiry', limit)
  for _, field in ipairs(fields) do expect_field(hash_named('unique'), field) end
  for _, field in ipairs(fields) do
    local holder, deadline = read_lock(field)
    if holder and deadline <= now then write_field(hash_named('unique'), field, false) end
  end
  run_on_all('ZREM', 'unique-expiry', fields)
  return #fields
end
