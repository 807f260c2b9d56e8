"""What a hooked method of a client does: find the request's breaker, or step aside."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cb_core.circuit.libraries import is_abort
from cb_core.clients import patching
from cb_core.clients.outgoing import NO_MATCH, Outgoing
from cb_core.clients.protection import Protection
from cb_core.clients.request import Request, sending
from cb_core.util.logs import Warnings

Function = patching.Function

in_force: list[Outgoing] = []  # The newest first.
warnings = Warnings()


class Hook(NamedTuple):
    owner: type
    method: str
    wrapper: Function  # As wrapt calls it: with the method, its object, `args` and `kwargs`.


def protecting(translate: Callable[..., Request], *, is_lowest: bool = False) -> Function:
    """Make a wrapper. `translate` takes the method, its object and the method's arguments.

    With `is_lowest`, other clients send through this one, and may have changed the host meanwhile.
    """

    def wrapper(send: Function, sender: object, args: Any, kwargs: Any) -> Any:
        protection = worker = None
        try:
            if in_force and not (is_lowest and sending.get()):
                request = translate(send, sender, *args, **kwargs)
                protection = _protection_for(request)
                if protection and not protection.breakers._origins:
                    worker = protection.breakers._worker()  # It raises if the settings are wrong.
        except Exception as error:
            protection = None
            note_fault(error)
        if protection is None:
            return send(*args, **kwargs)
        return (protection.send_async if request.is_async else protection.send)(request, worker)

    return wrapper


def _protection_for(request: Request) -> Protection | None:
    if (outer := sending.get()) and (outer is True or outer.address[0] == request.address[0]):
        return None
    for outgoing in in_force[:]:
        if outgoing.applies is None or outgoing.applies():
            found = outgoing.known.get(request.origin) or outgoing.find(request)
            if found is not NO_MATCH:
                return found
    return None


def note_fault(error: Exception) -> None:
    if is_abort(error):
        raise error
    # Only the type: the text may have the URL in it.
    kind = type(error).__name__
    warnings.once(kind, f"A request goes unprotected, since OUTGOING's hook raised {kind}.")
