"""Which views, tasks and commands call which breakers, and how each of those calls is protected.

`calls/runs.py` notes the calls, and the history stores them.
"""
