"""What a worker with many breakers pays for its sync, in a process of its own."""

import subprocess
import sys
from pathlib import Path

# The measured time follows a new process's extra work, and holds two foldings of the history.
_STEADY = """
import sys, time
from cb_core import Registry

registry = Registry(sys.argv[1])
functions = [registry.protect(f"service-{number}")(lambda: None) for number in range(100)]

def call_each_once_a_second(seconds):
    began = time.monotonic()
    for number, function in enumerate(functions * seconds, 1):
        function()
        if number % 10 == 0:  # In tens, or waking from sleep would be much of what is measured.
            time.sleep(max(0, began + number / 100 - time.monotonic()))

call_each_once_a_second(6)
began, used = time.monotonic(), time.process_time()
call_each_once_a_second(33)
print((time.process_time() - used) / (time.monotonic() - began))
"""

_ROUND_ROBIN = """
import gc, time
from cb_core import Registry

gc.disable()  # As timeit does. Which call a full collection falls on is chance.
registry = Registry("memory://")
functions = [registry.protect(f"service-{number}")(lambda: None) for number in range(1000)]
slowest, end = 0.0, time.monotonic() + 12
while time.monotonic() < end:
    for function in functions:
        began = time.thread_time()
        function()
        slowest = max(slowest, time.thread_time() - began)
print(slowest)
"""


def cpu_share(folder: Path) -> float:
    """Return the share of a core that 100 breakers on SQLite use, each called once a second."""
    return _measure(_STEADY, f"sqlite:///{folder.absolute() / 'breakers.db'}")


def slowest_call() -> float:
    """Return the CPU seconds of the slowest call, with 1,000 breakers on `memory://`."""
    return _measure(_ROUND_ROBIN)


def _measure(program: str, *arguments: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", program, *arguments]))
