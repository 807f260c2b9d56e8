"""Turn a breaker's openings into incidents, and tell people of each one once."""
