"""The load generator: `inferbus perf`."""
