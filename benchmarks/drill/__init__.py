"""Four faults, met by eight real workers, with each breaker that a team might choose."""
