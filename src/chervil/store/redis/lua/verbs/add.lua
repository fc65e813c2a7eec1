-- Adding jobs.

local function is_replaceable(old, job)
  return has_ended(old) and job.spec.may_rerun and old.stamp ~= job.stamp
end

-- Returns the id of the job whose unique key keeps `job` out, if any; and the live holder, if `job` repeats it.
local function contest_key(job)
  local holder_id = key_holder(job)
  if not holder_id or job.extra.unique[2] < DEBOUNCE then return holder_id end
  local holder = job_with(holder_id)
  if not holder or has_ended(holder) then return end
  -- One that has been replaced is another task by now, and is running through its replacement.
  return holder.state ~= ACTIVE and not holder.extra.first_name and holder_id, holder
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
  payloads.drop(holder)
  holder.options, holder.payload, holder.outside = job.options, job.payload, job.outside
  if job.outside > 0 then payloads.keep_staged(job.payload) end
  if holder.stamp ~= job.stamp then holder.created = now end -- in a resend, `add_job` needs the old time
  save(holder)
  local delay = debounce_delay(job)
  if not delay then return end
  if holder.extra.group_seat == IN_LINE then leave_group_line(holder) end
  reschedule(holder, delay)
end

local function follow(job, holder, edges)
  for _, edge in ipairs(edges) do
    if edge[1] == holder.id then return end
  end
  wait_for(job, holder.id, ALWAYS)
end

-- Returns whether the job is still live.
local function add_relations(job, running_holder)
  local extra = job.extra
  local edges = extra.parents or NONE
  if extra.eta then job.at = math.min(math.ceil(extra.eta * SECOND), NEVER) end
  extra.parents, extra.eta = nil, nil
  if extra.unique then
    if debounce_delay(job) then extra.delay = math.max(extra.delay or 0, debounce_delay(job)) end
    take_key(job)
  end
  index_relations(job)
  workflows.count(job, 1)
  if running_holder and extra.unique[2] == RERUN then follow(job, running_holder, edges) end
  if edges == NONE then return true end
  record_parents(job, edges)
  return wait_for_all(job, edges)
end

-- Returns the id of the job in the way, if there is one; and its queue, if the id is the new job's own.
local function add_job(job)
  local old = call.jobs[job.id]
  if (old and not is_replaceable(old, job)) or is_firing(job.id) then return job.id, old and old.spec.queue.name end

  local holder_id, holder
  if job.extra.unique then holder_id, holder = contest_key(job) end
  if holder_id then
    if holder then absorb_repeat(holder, job) end
    return holder_id
  end

  if old then remove(old) end
  call.jobs[job.id], job.filing = job, UNFILED
  if job.outside > 0 then payloads.keep_staged(job.payload) end
  if job.extra == NONE or add_relations(job, holder) then admit(job) end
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

-- The arguments are the number of swaps, three for each swap, and then runs of jobs. Returns the
-- positions of the jobs that were not added, each followed by what `add_job` said; or 0 if there are none,
-- or nothing if a swap's check fails.
function verbs.add(args)
  local stamp = call.stamp
  if args[1] == '0' and fastpath.add(args, stamp) then return 0 end
  local swaps = read_swaps(args, 2, tonumber(args[1]))
  local jobs, ids, staged, has_parents = {}, {}, {}, false
  for head, first, last in runs_in(args, 2 + 3 * #swaps) do
    for at = first, last, 2 do
      local job, position = new_job(stamp, head, args[at], args[at + 1]), #jobs + 1
      jobs[position], ids[position] = job, job.id
      has_parents = has_parents or job.extra.parents
      expect_relations(job)
      if job.outside > 0 then staged[#staged + 1] = job.payload end
    end
  end
  preload(ids)

  payloads.require_staged(staged)
  if not map.do_checks_hold(swaps) then
    payloads.drop_staged(staged)
    return false
  end
  if has_parents then check_parents(jobs) end

  for _, swap in ipairs(swaps) do map.apply_swap(swap, stamp) end
  local turned_away = {}
  for position = 1, #jobs do
    local obstacle, queue_name = add_job(jobs[position])
    if obstacle then
      table.insert(turned_away, position - 1)
      table.insert(turned_away, { obstacle, queue_name or nil })
    end
  end
  payloads.drop_staged(staged)
  return turned_away[1] and turned_away or 0
end

function verbs.add_one(args)
  local head, id, payload = args[1], args[2], args[3]
  return fastpath.add_one(call.stamp, head, id, payload) and 0 or verbs.add({ '0', head, '1', id, payload })
end

verbs.swap = verbs.add -- for a call with no jobs, which a full Redis lets through
