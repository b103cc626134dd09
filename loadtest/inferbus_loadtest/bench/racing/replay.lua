-- For wrk: sends the HTTP messages of a file in turn, and prints the totals as a last line of JSON.
-- In the file, each message follows a line that gives its length.

function init(args)
  local file, messages, turn = assert(io.open(args[1], "rb")), {}, 0
  for length in file:lines() do
    table.insert(messages, file:read(tonumber(length)))
  end
  if #messages == 1 then
    -- Without `request`, wrk asks for its message once, and does not copy it for each call.
    wrk.format = function() return messages[1] end
  else
    request = function()
      turn = turn % #messages + 1
      return messages[turn]
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"replies": %d, "us": %d, "mean_us": %f, "p50_us": %d, "p99_us": %d, "refused": %d, "lost": %d}',
    summary.requests, summary.duration, latency.mean, latency:percentile(50), latency:percentile(99),
    errors.status, errors.connect + errors.read + errors.write + errors.timeout
  ))
end
