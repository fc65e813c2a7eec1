-- How a call begins and ends.
--
-- The one declared key is the bare prefix, which never exists. While a cluster moves the app's slot, Redis
-- therefore turns every call away, and none runs against the half of the keys that is left.

local function begin(keys, args)
  local time = redis.call('TIME')
  prefix, now = keys[1], time[1] * SECOND + time[2]
  local may_create, is_resend, database = struct.unpack('>BBs', table.remove(args))
  local store = run('HMGET', 'store', 'format', 'sequence')
  if not store[1] then
    if may_create == 0 then refuse('CHERVIL_MISSING there is no store') end
    run('HSET', 'store', 'format', digits(FORMAT_VERSION))
  elseif tonumber(store[1]) ~= FORMAT_VERSION then
    refuse('CHERVIL_FORMAT ' .. store[1])
  end
  local sequence = tonumber(store[2]) or 0
  call = {
    database = database, is_resend = is_resend == 1, first_sequence = sequence, sequence = sequence,
    jobs = {}, changed = {}, queues = {}, lines = {}, workflows = {}, watched = {}, fired = 0, let_out = 0,
  }
end

local function commit()
  flush()
  for _, line in ipairs(call.lines) do close_line(line) end
  for name, tally in pairs(call.workflows) do close_workflow(name, tally) end
  if call.sequence > call.first_sequence then run('HSET', 'store', 'sequence', digits(call.sequence)) end
  for _, queue in ipairs(call.queues) do
    if queue.reminder then run('ZADD', 'queues', 'LT', digits(queue.reminder), queue.name) end
  end
end

local function announce()
  for _, queue in ipairs(call.queues) do
    if queue.has_work then publish('work', 'q' .. queue.name) end
    if queue.has_new_events then announce_events(queue) end
  end
  for _, job in ipairs(call.watched) do announce_job(job) end
  if call.has_notices then publish('work', 'n') end
end

local verbs = {}

-- Gives Redis a verb as a function. Only `add` is refused when Redis is full, so workers can drain it.
local function register(name)
  local verb = verbs[name]
  redis.register_function({
    function_name = LIBRARY .. '_' .. name,
    flags = name == 'add' and {} or { 'allow-oom' },
    callback = function(keys, args)
      begin(keys, args)
      local reply = verb(args)
      commit()
      announce()
      call = nil
      return reply
    end,
  })
end
