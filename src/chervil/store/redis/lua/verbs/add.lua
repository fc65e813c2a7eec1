-- Adding jobs. The arguments are a stamp, the swaps, and then five for each job.

local function new_job(id, spec, options, payload, extra, stamp)
  return {
    id = id, state = 0, token = 0, place = 0, stamp = stamp, created = now, started = 0, at = 0,
    spec = spec_from(spec), options = options, payload = payload, result = ABSENT, extra = unpack_extra(extra),
    record = ABSENT, is_filed = false, score = false,
  }
end

local function is_replaceable(old, job)
  return has_ended(old) and job.spec.may_rerun and old.stamp ~= job.stamp
end

-- The id of the job whose unique key keeps `job` out; or else the active holder that it takes the key from.
local function contest_key(job)
  local holder_id = key_holder(job)
  local holder = holder_id and job.extra.unique[2] >= DEBOUNCE and job_with(holder_id)
  if holder and holder.state == ACTIVE then return nil, holder end
  return holder_id
end

-- Refuses the call unless each parent is stored, or will be by the time that its child is added.
local function check_parents(jobs)
  local coming, keys = {}, {}
  for _, job in ipairs(jobs) do
    local old = job_with(job.id)
    if not old or is_replaceable(old, job) then
      local edges = job.extra.parents or NONE
      preload_parents(edges)
      for _, edge in ipairs(edges) do require_parent(edge[1], coming[edge[1]] or job_with(edge[1])) end
      local key = job.extra.unique and unique_field(job)
      if not (key and (keys[key] or contest_key(job)) or is_firing(job.id)) then coming[job.id] = job end
      if key then keys[key] = true end
    end
  end
end

local function debounce_delay(job)
  local unique = job.extra.unique
  return unique and unique[2] == DEBOUNCE and unique[3]
end

local function absorb_repeat(holder, job)
  holder.options = job.options
  set_payload(holder, job.payload)
  local delay = debounce_delay(job)
  if delay and holder.state <= DELAYED then
    holder.at = later(delay)
    make_ready(holder)
  end
end

-- Returns whether the job is still live.
local function tie(job, running_holder)
  local extra = job.extra
  local edges = extra.parents or NONE
  if extra.eta then job.at = math.min(math.ceil(extra.eta * SECOND), NEVER) end
  extra.parents, extra.eta = nil, nil
  if debounce_delay(job) then extra.delay = math.max(extra.delay or 0, debounce_delay(job)) end
  if extra.unique then take_key(job) end
  for _, tag in ipairs(extra.tags or NONE) do run('ZADD', 'tag:' .. tag, digits(next_in_sequence()), job.id) end
  if extra.workflow then run('ZADD', 'workflow:' .. extra.workflow, digits(next_in_sequence()), job.id) end
  count_in_workflow(job, 1)
  if running_holder and extra.unique[2] == RERUN then wait_for(job, running_holder.id, ALWAYS) end
  record_parents(job, edges)
  return wait_for_all(job, edges)
end

-- Returns the id of the job in the way, if there is one.
local function add_job(job)
  local old = call.jobs[job.id]
  if old and old.stamp == job.stamp and old.created ~= now and not old.is_resent then
    old.is_resent = true
    return nil
  end
  if (old and not is_replaceable(old, job)) or is_firing(job.id) then return job.id end

  local holder_id, running_holder
  if job.extra.unique then holder_id, running_holder = contest_key(job) end
  if holder_id then
    local holder = job.extra.unique[2] >= DEBOUNCE and job_with(holder_id)
    if holder and not has_ended(holder) then absorb_repeat(holder, job) end
    return holder_id
  end

  if old then remove(old) end
  call.jobs[job.id] = job
  if has_outside_payload(job) then
    local staged = job.payload
    job.payload = ABSENT
    set_payload(job, staged)
  end
  if job.extra == NONE or tie(job, running_holder) then admit(job) end
end

local function read_swaps(args, first, count)
  local swaps = {}
  for position = first, first + 3 * count - 1, 3 do
    local swap = cmsgpack.unpack(args[position])
    swap.value, swap.expected = args[position + 1], args[position + 2]
    swaps[#swaps + 1] = swap
  end
  return swaps
end

-- Returns the positions of the jobs that were not added, each followed by the id in its way; or nothing,
-- if a swap's check fails.
function verbs.add(args)
  local stamp, swaps = tonumber(args[1]), read_swaps(args, 3, tonumber(args[2]))
  local jobs, ids, staged, has_parents = {}, {}, {}, false
  for at = 3 + 3 * #swaps, #args, 5 do
    local job = new_job(args[at], args[at + 1], args[at + 2], args[at + 3], args[at + 4], stamp)
    local position = #jobs + 1
    jobs[position], ids[position] = job, job.id
    has_parents = has_parents or job.extra.parents
    if has_outside_payload(job) then staged[#staged + 1] = 'staged:' .. job.payload:sub(2) end
  end
  preload(ids)

  for _, key in ipairs(staged) do
    if run('EXISTS', key) == 0 then refuse('OOM a payload was evicted on its way in') end
  end
  local do_hold, are_made = check_swaps(swaps, stamp)
  for _, id in ipairs(swaps[1] and ids or NONE) do
    are_made = are_made or (job_with(id) and job_with(id).stamp == stamp)
  end
  if not (do_hold or are_made) then return false end
  if has_parents then check_parents(jobs) end

  for _, swap in ipairs(are_made and NONE or swaps) do apply_swap(swap, stamp) end
  local turned_away = {}
  for position = 1, #jobs do
    local obstacle = add_job(jobs[position])
    if obstacle then
      table.insert(turned_away, position - 1)
      table.insert(turned_away, obstacle)
    end
  end
  for _, key in ipairs(turned_away[1] and staged or NONE) do run('DEL', key) end
  return turned_away
end

verbs.swap = verbs.add -- for a call with no jobs, which a full Redis lets through
