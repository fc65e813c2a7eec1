-- Lines, which hold back the jobs of one group key or one task. A job's seat in a line is in its `extra`.

local IN_LINE, LET_OUT, CLAIMED = 1, 2, 3
local COUNTS = '>I4I4I4' -- of a line's jobs: waiting in it, let out, and let out but not yet claimed
local WINDOW = 4 -- how many unclaimed jobs a line with no concurrency limit has out
local ONE_AT_A_TIME, UNLIMITED = { concurrency = 1 }, { concurrency = 1 / 0 }

local make_ready -- in moves.lua

local function open_line(family, key, seat, limits)
  local name, counts = 'line:' .. family .. key, run('HGET', 'lines:' .. family, key)
  local waiting, out, unclaimed = 0, 0, 0
  if counts then waiting, out, unclaimed = struct.unpack(COUNTS, counts) end
  return note('lines', {
    name = name, family = family, key = key, seat = seat, limits = limits,
    pace = limits.rate and open_pace(name, limits.rate),
    waiting = waiting, out = out, unclaimed = unclaimed,
  })
end

local function close_lines()
  local counts = {} -- by family
  for _, line in ipairs(call.lines) do
    if line.waiting + line.out > 0 then
      local fields = counts[line.family] or {}
      counts[line.family], fields[#fields + 1] = fields, line.key
      fields[#fields + 1] = struct.pack(COUNTS, line.waiting, line.out, line.unclaimed)
    else
      run('HDEL', 'lines:' .. line.family, line.key)
    end
  end
  for family, fields in pairs(counts) do run_on_all('HSET', 'lines:' .. family, fields) end
end

local function family_of(kind, name)
  return kind .. ':' .. digits(#name) .. ':' .. name .. ':'
end

local groups_of = once_per_call(function(queue)
  return {
    family = family_of('group', queue.name),
    limits = read_limits('group', queue.name) or ONE_AT_A_TIME,
    lines = {},
  }
end)

local function group_line(queue, key)
  local groups = groups_of(queue)
  groups.lines[key] = groups.lines[key]
    or open_line(groups.family, key, 'group_seat', read_limits('group', queue.name, key) or groups.limits)
  return groups.lines[key]
end

local task_line = once_per_call(function(name)
  return open_line(family_of('task', name), '', 'task_seat', task_limits(name) or UNLIMITED)
end)

local function has_room(line)
  local concurrency = line.limits.concurrency
  if concurrency then return line.out < concurrency end
  return line.unclaimed < WINDOW
end

local function seat_outside(line, job)
  line.out, line.unclaimed = line.out + 1, line.unclaimed + 1
  edit(job)[line.seat] = LET_OUT
end

-- Says whether it stopped at the call's bound. One job goes out even then, so that no line stalls.
local function let_out(line)
  while line.waiting > 0 and has_room(line) do
    local job = job_with(run('ZPOPMIN', line.name)[1])
    line.waiting = line.waiting - 1
    seat_outside(line, job)
    make_ready(job)
    call.let_out = call.let_out + 1
    if call.let_out >= MAX_BATCH_JOBS then return true end
  end
  return false
end

-- Has a job join a line unless it is in it already, and says whether it is out.
local function pass(line, job)
  if not job.extra[line.seat] then
    if line.waiting == 0 and has_room(line) then
      seat_outside(line, job)
    else
      line.waiting = line.waiting + 1
      edit(job)[line.seat] = IN_LINE
      run('ZADD', line.name, digits(next_in_sequence()), job.id)
    end
  end
  return job.extra[line.seat] ~= IN_LINE
end

local function note_claim(line, job)
  if not line then return end
  charge(line.pace)
  if job.extra[line.seat] == LET_OUT then
    edit(job)[line.seat] = CLAIMED
    line.unclaimed = line.unclaimed - 1
    let_out(line)
  end
end

local function leave(line, job)
  local seat = job.extra[line.seat]
  edit(job)[line.seat] = nil
  if seat == IN_LINE then
    line.waiting = line.waiting - 1
    run('ZREM', line.name, job.id)
  else
    line.out = line.out - 1
    if seat == LET_OUT then line.unclaimed = line.unclaimed - 1 end
    let_out(line)
  end
end

local function leave_task_line(job)
  if job.extra.task_seat then leave(task_line(job.spec.name), job) end
end

local function leave_group_line(job)
  if job.extra.group_seat then leave(group_line(job.spec.queue, job.extra.group_key), job) end
end
