-- Setting limits.

-- Stores limits. `widen` follows, since their lines may be too many for one call.
function verbs.set_limits(args)
  local kind, name, key = unpack(cmsgpack.unpack(args[1]))
  if args[2] == ABSENT then
    run('HDEL', 'limits:' .. kind, scope_of(name, key))
  else
    run('HSET', 'limits:' .. kind, scope_of(name, key), args[2])
    call.has_limits = run('HSET', 'store', 'has_limits', '1')
  end
  if kind == 'queue' then
    local queue = queue_named(name)
    queue.has_work = true
    if not queue.limits.has_events then run('UNLINK', 'events:' .. name) end
  end
end

-- Lets jobs out of some of a scope's lines. Returns the cursor to go on from, or nothing when done.
function verbs.widen(args)
  local kind, name, key = unpack(cmsgpack.unpack(args[1]))
  local cursor = args[2]
  if kind == 'task' then return let_out(task_line(name)) and cursor end
  local queue = queue_named(name)
  if key then return let_out(group_line(queue, key)) and cursor end
  local next_cursor, fields = unpack(run('HSCAN', 'lines:' .. groups_of(queue).family, cursor, 'COUNT', '200'))
  for position = 1, #fields, 2 do
    if let_out(group_line(queue, fields[position])) then return cursor end
  end
  return next_cursor ~= '0' and next_cursor
end
