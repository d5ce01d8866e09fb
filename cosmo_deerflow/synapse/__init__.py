"""Make cosmonapse safe for long runs: concurrent intake, replicas, limits, events as signals."""
