-- Receipts, which store/receipts.py explains. Each is a stamp, a deadline, and the reply unless that was 0.
--
-- They are fields of `store`, which every call reads and nearly every add writes, so they cost no command.

local receipts = {}

function receipts.pack(stamp, keep, reply)
  local receipt = struct.pack('>dd', stamp, now + keep * SECOND)
  return reply == 0 and receipt or receipt .. cmsgpack.pack(reply)
end

function receipts.reply_in(receipt)
  return #receipt == 16 and 0 or cmsgpack.unpack(receipt:sub(17))
end

-- Removes the expired ones among a sample, as Redis does with keys, and says whether that was many.
function receipts.expire()
  local sample, expired = run('HRANDFIELD', 'store', '64', 'WITHVALUES'), {}
  for at = 1, #sample, 2 do
    if sample[at]:sub(1, 7) == 'sender:' and struct.unpack('>d', sample[at + 1], 9) <= now then
      expired[#expired + 1] = sample[at]
    end
  end
  run_on_all('HDEL', 'store', expired)
  return #expired > 16
end
