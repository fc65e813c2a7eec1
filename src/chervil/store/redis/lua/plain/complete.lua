-- Completing plain jobs, and letting out those that stood behind them in their groups.

local COMPLETE = 0
local STATE_AT, TOKEN_AT, STARTED_AT, PLACE_AT, STAMP_AT = 4, 5, 21, 29, 37

local function payload_key(record)
  return 'payload:' .. select(4, struct.unpack('>xxxxxI4c0xI4c0xI4c0xI4c0', record, OUTSIDE_AT))
end

-- As `move_lines_up`.
local function let_out_successors()
  local ids, lines, seats = pop_heads()
  if not ids[1] then return end
  local found, records = run('HMGET', 'jobs', unpack(ids)), {}
  for position = 1, #ids do
    local id, record = ids[position], found[position]
    local spec, _, extra
    if record then spec, _, extra = plain_spec(record, OUTSIDE_AT) end
    if spec and only_seat(extra) == IN_LINE then
      local queue, place = spec.queue, struct.pack('>d', last_place())
      local seat_at = OUTSIDE_AT + 13 + #spec.packed + #extra
      local removed, added = index_of(queue, BLOCKED).removed, index_of(queue, WAITING).added
      removed[#removed + 1] = record:sub(PLACE_AT, STAMP_AT - 1) .. id
      added[#added + 1] = spec.rank
      added[#added + 1] = place .. id
      records[#records + 1] = id
      records[#records + 1] = RECORD_OPENING .. '\1' .. record:sub(TOKEN_AT, PLACE_AT - 1) .. place
        .. record:sub(STAMP_AT, seat_at - 1) .. string.char(seats[position]) .. record:sub(seat_at + 1)
      queue.has_work = true
    else
      remember({ id }, { record })
      let_out(call.jobs[id], lines[position], seats[position])
    end
  end
  run_on_all('HSET', 'jobs', records)
  write_indexes()
end

-- Each tie is its name, the job's id and spec, and what `only_tie` gave; for a watcher, the ended record.
local function release_all(ties)
  for position = 1, #ties do
    local name, id, spec, value, seat = unpack(ties[position], 1, 5)
    if name == 'group_key' then
      vacate(group_line(spec.queue, value), seat, id)
    elseif name == 'unique' then
      free_key(value, value.field)
    else
      watchers.announce(id, value)
    end
  end
  if call.stirred then let_out_successors() end
end

-- The arguments are those of `verbs.settle`.
function plain.complete(ids, args)
  local found = run('HMGET', 'jobs', unpack(ids))
  local status = struct.pack('>c3Bdd', RECORD_OPENING, COMPLETED, 0, now)
  local records, gone, dropped, is_settled, ties, by_queue, count = {}, {}, {}, {}, {}, {}, 0
  local terms, leased, last_spec, expiry, ended, kept -- of the outcome before
  for position = 1, #ids do
    local id, record, result = ids[position], found[position], args[3 * position]
    if args[3 * position - 1] ~= terms then
      terms = args[3 * position - 1]
      local token, verdict = struct.unpack(TERMS, terms)
      leased = verdict == COMPLETE and struct.pack('>Bd', ACTIVE, token)
    end
    if not (record and leased) or is_settled[id] or record:find(leased, STATE_AT, true) ~= STATE_AT then
      return remember(ids, found)
    end
    local spec, outside, extra = plain_spec(record, OUTSIDE_AT, last_spec)
    if not spec then return remember(ids, found) end
    if spec ~= last_spec then
      local moved = by_queue[spec.queue] or { ended = {}, kept = {} }
      by_queue[spec.queue], ended, kept = moved, moved.ended, moved.kept
      last_spec, expiry = spec, digits(later(spec.keep))
    end
    is_settled[id], ended[#ended + 1] = true, id
    if outside > 0 then dropped[#dropped + 1] = payload_key(record) end
    local is_staying = is_kept(spec, result)
    if is_staying then
      local filed = #kept
      count = count + 2
      records[count - 1] = id
      -- With no retries it has no result yet, which takes up the last byte.
      records[count] = status .. record:sub(STARTED_AT, -2) .. result
      kept[filed + 1] = expiry
      kept[filed + 2] = id
    else
      gone[#gone + 1] = id
    end
    if extra ~= ABSENT then
      local seat, tie, value = only_seat(extra), only_tie(extra)
      if seat then
        tie, value = 'group_key', cmsgpack.unpack(extra:sub(#BEFORE_KEY + 1, -#BEFORE_SEAT - 2))
        expect_field(groups_of(spec.queue).counts, value)
      elseif tie == 'unique' then
        value = sketch(id, spec, value)
      elseif tie == 'is_watched' then
        value = is_staying and records[count]
      else
        return remember(ids, found)
      end
      ties[#ties + 1] = { tie, id, spec, value, seat }
    end
  end

  for position = 1, #dropped do run('DEL', dropped[position]) end
  run_on_all('HDEL', 'jobs', gone)
  run_on_all('HSET', 'jobs', records)
  for queue, moved in pairs(by_queue) do
    run_on_all('ZREM', index_key(queue.name, ACTIVE), moved.ended)
    run_on_all('ZADD', index_key(queue.name, COMPLETED), moved.kept)
    remind(queue, now) -- `tick` works out when the first of them expires
  end
  release_all(ties)
  return true
end
