"""How long a new interpreter takes to import each library, with its bytecode cached."""

import os
import subprocess
import sys

from benchmarks.speed.turns import OURS, Rounds

ROUNDS = 21
_IMPORTS = {OURS: "from cb_core import Registry", "circuitbreaker": "import circuitbreaker"}
_PROGRAM = "import time; began = time.perf_counter_ns(); {}; print(time.perf_counter_ns() - began)"


def run() -> Rounds:
    times: Rounds = {name: [] for name in _IMPORTS}
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    for _ in range(ROUNDS + 1):
        for name, statement in _IMPORTS.items():
            command = [sys.executable, "-c", _PROGRAM.format(statement)]
            times[name].append(float(subprocess.check_output(command, env=environment)))
    return {name: each[1:] for name, each in times.items()}  # The first fills the cache.
