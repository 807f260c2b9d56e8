"""`rate_limit` with real workers, stores and servers."""
