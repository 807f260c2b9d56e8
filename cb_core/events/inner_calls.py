"""Watch the protected calls that a replayed function makes, since it may hide their failures."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from cb_core.errors import RejectedError


class Setback(NamedTuple):
    """Why a protected call did not do its work."""

    why: str  # It is stored, so it must hold no secret.
    outcome: object = None  # The error or the response, which may ask for a pause.
    is_failure: bool = True  # Otherwise the call was refused, or was asked to wait.


@dataclass(eq=False, slots=True)
class InnerCalls:
    """One replay's record. Each protected call that starts in the function clears `setback`."""

    own_options: object  # Those of the replayed call, which tell its attempts from the inner ones.
    setback: Setback | None = None


inner_calls: ContextVar[InnerCalls | None] = ContextVar("breakerboard_inner_calls", default=None)


def note_rejection(error: RejectedError) -> None:
    if calls := inner_calls.get():
        calls.setback = Setback(type(error).__name__, error, is_failure=False)
