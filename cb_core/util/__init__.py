"""Small helpers that know nothing of breakers: text, values, time, threads and processes."""
