"""Real gunicorn with 16 sync workers, against a real server that is overloaded or slow."""
