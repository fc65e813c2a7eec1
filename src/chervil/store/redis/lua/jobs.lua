-- Job records, which a call reads once and changes in memory.
--
-- A record is a MessagePack array of byte strings whose lengths have a fixed width, so that Lua reads it
-- with one `struct.unpack`, and Python with one decode:
--
--   status   state, token, `at` (when due, or ended), started, place, stamp, created, and `outside`
--   spec     queue, name, priority and retention; a batch mostly shares one, which is decoded once
--   extra    a map of all that most jobs lack: links, counts of retries, slots in lines, marks
--   options  the caller's bytes
--   payload  likewise; or, if `outside` gives their length, the name under which they are kept
--   result   as Python packed it

local RECORD_OPENING, BYTES = '\150\196\53', 198 -- an array of six, then 53 bytes; a 32-bit length follows
local OUTSIDE_AT = 53 -- where Python's part of a record begins
local NO_RESULT = '\192'
local FILED, UNFILED = true, false

local specs, spec_count = {}, 0 -- these outlive a call, since most calls meet the same few

local function spec_from(packed)
  local spec = specs[packed]
  if not spec then
    if spec_count == MAX_BATCH_JOBS then specs, spec_count = {}, 0 end
    local queue_name, name, priority, keep, keep_dead, may_rerun = unpack(cmsgpack.unpack(packed))
    spec = {
      packed = packed, queue_name = queue_name, name = name, priority = priority, rank = digits(-priority),
      keep = keep, keep_dead = keep_dead, may_rerun = may_rerun,
    }
    specs[packed], spec_count = spec, spec_count + 1
  end
  if spec.met_in ~= call_count then spec.queue, spec.met_in = queue_named(spec.queue_name), call_count end
  return spec
end

local function altered_spec(spec, queue, name, priority)
  return spec_from(cmsgpack.pack({
    queue or spec.queue.name, name or spec.name, priority or spec.priority,
    spec.keep, spec.keep_dead, spec.may_rerun,
  }))
end

local function decode(id, record)
  local state, token, at, started, place, stamp, created, outside, spec, extra, options, payload, result_at =
    struct.unpack('>xxxBddddddI4xI4c0xI4c0xI4c0xI4c0', record)
  return {
    id = id, state = state, token = token, at = at, started = started, place = place, stamp = stamp,
    created = created, outside = outside, spec = spec_from(spec),
    extra = extra == ABSENT and NONE or cmsgpack.unpack(extra),
    options = options, payload = payload, result = record:sub(result_at),
    record = record, -- false while it has changes to write
    filing = FILED, -- or the score with which it has yet to go into the index of its state; or UNFILED
  }
end

local function encode(job)
  local spec, options, payload = job.spec.packed, job.options, job.payload
  local extra = job.extra ~= NONE and next(job.extra) and cmsgpack.pack(job.extra) or ABSENT
  return struct.pack(
    '>c3BddddddI4BI4c0BI4c0BI4c0BI4c0c0', RECORD_OPENING,
    job.state, job.token, job.at, job.started, job.place, job.stamp, job.created, job.outside,
    BYTES, #spec, spec, BYTES, #extra, extra, BYTES, #options, options, BYTES, #payload, payload, job.result
  )
end

-- Python gives the part of a new record from `outside` to the payload's length, as its `head`.
local function new_job(stamp, head, id, payload)
  local status = struct.pack('>c3Bdddddd', RECORD_OPENING, UNBORN, 0, 0, 0, 0, stamp, now)
  return decode(id, status .. head .. struct.pack('>I4', #payload) .. payload .. NO_RESULT)
end

-- New jobs come in runs: a head, how many share it, and the id and payload of each. This goes through the
-- runs, and gives each one's head and the positions of its first and last id.
local function runs_in(args, at)
  return function()
    local head, first = args[at], at + 2
    if not head then return end
    at = first + 2 * args[at + 1]
    return head, first, at - 2
  end
end

local function remember(ids, records)
  local known = call.jobs
  for position = 1, #ids do
    local id, record = ids[position], records[position]
    if known[id] == nil then known[id] = record and decode(id, record) end
  end
end

-- Reads many jobs with one command, so that `job_with` finds them in memory.
local function preload(ids)
  read_unknown('jobs', ids, call.jobs, decode)
end

local function job_with(id)
  if call.jobs[id] == nil then
    local record = run('HGET', 'jobs', id)
    call.jobs[id] = record and decode(id, record)
  end
  return call.jobs[id]
end

local function has_ended(job)
  return job.state > ACTIVE
end

local function save(job)
  if job.record then
    job.record = false
    call.changed[#call.changed + 1] = job
  end
end

-- Marks a job as changed, and returns its `extra` for editing.
local function edit(job)
  save(job)
  if job.extra == NONE then job.extra = {} end
  return job.extra
end

-- Payloads that are too long for a record. Python stages them, so that they never pass through Lua.

local payloads = {}

function payloads.is_outside(job)
  return job.outside > 0 and job.state ~= COMPLETED
end

function payloads.drop(job)
  if payloads.is_outside(job) then run('DEL', 'payload:' .. job.payload) end
end

function payloads.require_staged(names)
  for _, name in ipairs(names) do
    if run('EXISTS', 'staged:' .. name) == 0 then refuse('OOM a payload was evicted on its way in') end
  end
end

function payloads.keep_staged(name)
  run('RENAME', 'staged:' .. name, prefix .. 'payload:' .. name)
  run('PERSIST', 'payload:' .. name)
end

function payloads.drop_staged(names)
  for _, name in ipairs(names) do run('DEL', 'staged:' .. name) end
end

function payloads.replace(job, payload)
  payloads.drop(job)
  job.payload, job.outside = payload, 0
  if #payload > MAX_KEPT_PAYLOAD then
    job.payload, job.outside = digits(next_in_sequence()), #payload
    run('SET', 'payload:' .. job.payload, payload)
  end
  save(job)
end

-- Jobs as they go back to Python, where wire.py reads them.

local function size_of(job)
  local payload = payloads.is_outside(job) and job.outside or #job.payload
  return payload + #job.options + #job.result - 1 + (job.extra.parent_count or 0) * PARENT_BYTES
end

-- Each is a digit for when the edge fires, and then the parent's id.
local function parents_of(job)
  return job.extra.parent_count and run('ZRANGE', 'parents:' .. job.id, '0', '-1')
end

-- What Python needs besides the record to describe a job, or nil if the record is all.
local function annex_of(job, with_contents)
  local parents = parents_of(job)
  local meta = with_contents and job.extra.has_meta and run('HGET', 'meta', job.id)
  local payload = with_contents and payloads.is_outside(job) and run('GET', 'payload:' .. job.payload)
  if parents or meta or payload then return { job.id, parents or NONE, meta or false, payload or false } end
end

local function describe(jobs, with_contents)
  flush()
  local ids, records, annexes = {}, {}, {}
  for position = 1, #jobs do
    local job = jobs[position]
    ids[position], records[position] = job.id, job.record
    if with_contents or job.extra ~= NONE then annexes[#annexes + 1] = annex_of(job, with_contents) end
  end
  return { ids, records, annexes }
end
