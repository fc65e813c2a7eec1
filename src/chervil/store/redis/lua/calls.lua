-- How a call begins and ends.
--
-- The one declared key is the bare prefix, which never exists. While a cluster moves the app's slot, Redis
-- therefore turns every call away, and none runs against the half of the keys that is left.

-- Returns the sender's receipt, if it is for this very call.
local function begin(keys, context, is_adding)
  local time = redis.call('TIME')
  prefix, now = keys[1], time[1] * SECOND + time[2]
  local may_create, accepts_risks, is_resend, channels, sender, keep, stamp = struct.unpack('>BBBssdd', context)
  local policy = is_adding and accepts_risks == 0 and damage.evicting_policy()
  if policy then refuse('CHERVIL_EVICTS ' .. policy) end
  local store = run(
    'HMGET', 'store', 'format', 'sequence', 'has_limits', 'has_marks', sender, 'is_recounting', 'offers_until'
  )
  local restored = not store[1] and damage.restore_header()
  if restored then
    store = restored
  elseif not store[1] then
    if may_create == 0 then refuse('CHERVIL_MISSING there is no store') end
    run('HSET', 'store', 'format', digits(FORMAT_VERSION))
  elseif tonumber(store[1]) ~= FORMAT_VERSION then
    refuse('CHERVIL_FORMAT ' .. store[1])
  end
  local sequence = tonumber(store[2]) or 0
  call_count = call_count + 1
  call = {
    channels = channels, is_resend = is_resend == 1, first_sequence = sequence, sequence = sequence,
    has_limits = store[3], has_marks = store[4], is_recounting = store[6], fired = 0, let_out = 0,
    jobs = {}, changed = {}, queues = {}, sender = sender, receipt_keep = keep, stamp = stamp,
    offers_until = store[7] and tonumber(store[7]) or 0,
  }
  if restored then damage.note('header', 'store') end
  if store[5] and struct.unpack('>d', store[5]) == stamp then return store[5] end
end

local function commit(reply)
  if call.lost then damage.clear_lost() end
  move_lines_up()
  flush()
  if call.lines then close_lines() end
  if call.hashes then close_hashes() end
  if call.workflows then workflows.close() end
  if call.sender ~= ABSENT then
    local receipt = receipts.pack(call.stamp, call.receipt_keep, reply)
    run('HSET', 'store', 'sequence', digits(call.sequence), call.sender, receipt)
  elseif call.sequence > call.first_sequence then
    run('HSET', 'store', 'sequence', digits(call.sequence))
  end
end

local function announce()
  for position = 1, #call.queues do
    local queue = call.queues[position]
    if queue.reminder then run('ZADD', 'queues', 'LT', digits(queue.reminder), queue.name) end
    if queue.has_work then publish('work', 'q' .. queue.name) end
    if queue.has_new_events then logs.announce_events(queue) end
  end
  if call.watched then watchers.announce_all() end
  if call.has_notices then publish('work', 'n') end
end

function perform(verb, keys, args, is_adding)
  local receipt = begin(keys, table.remove(args), is_adding)
  if receipt then return receipts.reply_in(receipt) end
  local reply = verb(args)
  commit(reply)
  announce()
  if call.damage then
    if not call.is_audit then run('HSET', 'store', 'is_damaged', '1') end
    reply = damage.report(reply)
  end
  call = nil
  return reply
end

function register(name, verb, flags)
  local is_adding = not flags[1] -- only the others may run on a full Redis
  local function callback(keys, args) return perform(verb, keys, args, is_adding) end
  redis.register_function({ function_name = name, callback = callback, flags = flags })
end

-- Receipts, which store/common.py explains. Each is a stamp, a deadline, and the reply unless that was 0.
--
-- They are fields of `store`, which every call reads and nearly every add writes, so they cost no command.

function receipts.pack(stamp, keep, reply)
  local receipt = struct.pack('>dd', stamp, now + keep * SECOND)
  return reply == 0 and receipt or receipt .. cmsgpack.pack(reply)
end

function receipts.reply_in(receipt)
  return #receipt == 16 and 0 or cmsgpack.unpack(receipt:sub(17))
end

local EXPIRING = { sender = true, offer = true, idle = true }

-- Removes the expired receipts and offers among a sample, and says whether that was many.
function receipts.expire()
  local sample, expired = run('HRANDFIELD', 'store', '64', 'WITHVALUES'), {}
  for at = 1, #sample, 2 do
    if EXPIRING[sample[at]:match('^(%a+):') or ''] and struct.unpack('>d', sample[at + 1], 9) <= now then
      expired[#expired + 1] = sample[at]
    end
  end
  run_on_all('HDEL', 'store', expired)
  return #expired > 16
end
