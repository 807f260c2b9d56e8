"""Raise, as a signal handler would, at each place in turn where Python might run one."""

import dis
import sys
from functools import cache
from itertools import count, pairwise
from pathlib import Path
from traceback import walk_stack

import cb_core
from cb_core.fleet import round

_OURS = str(Path(cb_core.__file__).parent)
_ROUNDS = round.__file__


class Interrupt(Exception):
    """Like Celery's soft time limit, which `except Exception` catches."""


@cache
def _places(code):
    """CPython runs a handler when a function starts, after a call, and when a loop repeats."""
    steps = dis.Bytecode(code)
    return {
        step.offset
        for before, step in pairwise(steps)
        if before.opname in ("RESUME", "CALL", "CALL_KW", "CALL_FUNCTION_EX")
        or ("JUMP_BACKWARD" in step.opname and "NO_INTERRUPT" not in step.opname)
        if not _changes_handler(before, step, steps.exception_entries)
    }


def _changes_handler(before, step, entries):
    # A handler raises as part of the call itself. A tracer can raise only at the next step, so it
    # must not where that step has other exception handlers.
    def handler(offset):
        return next((each.target for each in entries if each.start <= offset < each.end), None)

    return before.opname.startswith("CALL") and handler(before.offset) != handler(step.offset)


def _is_ours(frame):
    # With a real store the sync's rounds have a thread of their own, which gets no signals.
    return frame.f_code.co_filename.startswith(_OURS) and not any(
        caller.f_code.co_filename == _ROUNDS for caller, _ in walk_stack(frame)
    )


def interrupt_at(number, work, kind):
    """Run `work`, and raise at its nth such place in our code. Return the error, if any."""
    passed, raised = count(), []

    def trace(frame, event, _):
        if event == "call" and not _is_ours(frame):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and frame.f_lasti in _places(frame.f_code) and next(passed) == number:
            raised.append(kind(f"at {frame.f_code.co_filename}:{frame.f_lineno}"))
            raise raised[0]
        return trace

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before `settrace`.
    sys.settrace(trace)
    try:
        work()
    except kind:
        pass
    finally:
        sys.settrace(previous)
    return raised.pop() if raised else None
