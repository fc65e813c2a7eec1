-- Counting lines and workflows again. A count is only true if nothing moves meanwhile, so these two are not
-- bounded as other calls are.

-- Visits the jobs of an index that have an `extra`, without keeping them in memory.
local function for_each_tied(key, state, visit)
  for first = 0, run('ZCARD', key) - 1, MAX_BATCH_JOBS do
    local ids = ids_in(run('ZRANGE', key, digits(first), digits(first + MAX_BATCH_JOBS - 1)), state)
    for position, record in ipairs(run('HMGET', 'jobs', unpack(ids))) do
      if record and select(2, struct.unpack('>xxxxxI4c0xI4', record, OUTSIDE_AT)) > 0 then
        visit(decode(ids[position], record))
      end
    end
  end
end

local function for_each_field(key, visit)
  local cursor, fields = '0', nil
  repeat
    cursor, fields = unpack(run('HSCAN', key, cursor, 'COUNT', digits(MAX_BATCH_JOBS)))
    for at = 1, #fields, 2 do visit(fields[at]) end
  until cursor == '0'
end

local function open_all_lines(queue_names)
  for _, name in ipairs(queue_names) do
    local queue = queue_named(name)
    for_each_field(groups_of(queue).counts.key, function(key) group_line(queue, key) end)
  end
  for_each_field('limits:task', function(scope) task_line(cmsgpack.unpack(scope)[1]) end)
end

local function correct_line(line, seats)
  local waiting = seats[IN_LINE]
  if run('ZCARD', key_of(line)) ~= waiting then
    for _, id in ipairs(run('ZRANGE', key_of(line), '0', '-1')) do
      if not seats[id] then run('ZREM', key_of(line), id) end
    end
    waiting = run('ZCARD', key_of(line))
  end
  local out = seats[LET_OUT] + seats[PASSED]
  if line.waiting ~= waiting or line.out ~= out or line.unclaimed ~= seats[LET_OUT] then
    damage.note('count', line.key ~= '' and line.key or line.family.stem)
    line.waiting, line.out, line.unclaimed = waiting, out, seats[LET_OUT]
  end
  if line.out == 0 or call.damage then stir(line) end
end

-- Sets the counts of every line from the seats of the live jobs, and frees those that follow no holder.
function damage.recount_lines(queue_names, has_ties)
  flush()
  open_all_lines(queue_names)
  for _, line in ipairs(call.lines or NONE) do has_ties = has_ties or line.waiting + line.out > 0 end
  if not has_ties then return end
  local seats_in, sharing, followers = {}, {}, {}
  local function count(job, line)
    local seats, seat = seats_in[line] or { 0, 0, 0 }, job.extra[line.seat]
    seats_in[line], seats[seat], seats[job.id] = seats, seats[seat] + 1, seat == IN_LINE or nil
  end
  local function visit(job)
    local extra = job.extra
    if extra.group_seat then count(job, group_line(job.spec.queue, extra.group_key)) end
    if extra.task_seat then count(job, task_line(job.spec.name)) end
    if extra.unique then
      local field = unique_field(job)
      sharing[field] = (sharing[field] or 0) + 1
      if extra.pending then followers[job.id] = field end
    end
  end
  for _, name in ipairs(queue_names) do
    for state = WAITING, ACTIVE do for_each_tied(index_key(name, state), state, visit) end
  end
  for _, line in ipairs(call.lines or NONE) do correct_line(line, seats_in[line] or { 0, 0, 0 }) end
  for id, field in pairs(call.has_marks and NONE or followers) do
    if sharing[field] == 1 and job_with(id).extra.pending then damage.check_edges(job_with(id)) end
  end
end

-- Returns how many jobs it read.
function damage.recount_workflow(name)
  local key, tally = 'workflow:' .. name, workflows.tally_of(name)
  local ids = run('ZRANGE', key, '0', '-1')
  local kept_until, dead_kept_until = tally.kept_until, tally.dead_kept_until
  tally.stored, tally.live, tally.dead = 0, 0, 0
  for _, id in ipairs(ids) do
    local record = run('HGET', 'jobs', id)
    local job = record and decode(id, record)
    if job and job.extra.workflow == name then workflows.count(job, 1) else run('ZREM', key, id) end
  end
  if kept_until > 0 then tally.kept_until, tally.dead_kept_until = kept_until, dead_kept_until end
  return #ids
end
