"""Incidents on real gunicorn, with the README's set-up, with no breaker, and with a peer."""
