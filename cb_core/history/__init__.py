"""What happened to each breaker: workers record it, one at a time folds it, operators read it."""
