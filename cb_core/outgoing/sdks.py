"""Keep an SDK from sleeping and retrying after a refusal, as it would after a failed connection.

Each SDK has a method that decides whether to retry. It is made to say no if a breaker refused the
request, so that the SDK raises its usual connection error at once. All other errors it judges as
before. A process that has refused no request has no SDK touched.

Those methods are private. The public way, a made-up response with a header that forbids a retry,
would give the caller an error that blames the server, and has no rejection in it.
"""

import inspect
import sys
from functools import wraps
from typing import Any, NamedTuple

from cb_core.circuit.libraries import was_refused
from cb_core.outgoing import Function
from cb_core.util.logs import Warnings


class Decision(NamedTuple):
    """A method that takes the last try's error among its arguments."""

    module: str
    owner: str
    method: str
    decline: Function  # Stands in for the method. It takes that, and then its arguments.


def _with_none_left(decide: Function, *args: Any, **kwargs: Any) -> Any:
    """openai's method raises the caller's error when it is told that no retries remain."""
    call = inspect.signature(decide).bind(*args, **kwargs)
    call.arguments["remaining"] = 0
    return decide(*call.args, **call.kwargs)


def _answering(no: object) -> Function:
    return lambda *args, **kwargs: no


_DECISIONS = (
    Decision("openai._base_client", "BaseClient", "_prepare_transport_retry", _with_none_left),
    Decision(
        "anthropic._base_client", "BaseClient", "_should_retry_exception", _answering((False, None))
    ),
    Decision("stripe._http_client", "HTTPClient", "_should_retry", _answering(False)),
    Decision("botocore.endpoint", "Endpoint", "_needs_retry", _answering(False)),
)
_MARK = "breakerboard_declines"  # On a method that has been replaced.
_warnings = Warnings()


def stop_retries() -> None:
    """Call it before raising a refusal. An SDK that sent the request is loaded by then."""
    for decision in _DECISIONS:
        owner = getattr(sys.modules.get(decision.module), decision.owner, None)
        if owner is None:
            continue
        decide = getattr(owner, decision.method, None)
        if decide is None:
            sdk = decision.module.partition(".")[0]
            _warnings.once(
                sdk,
                f"This version of {sdk} may pause and retry when a breaker refuses its request. "
                "Upgrade it or Breakerboard, or turn its retries off.",
            )
        elif not hasattr(decide, _MARK):
            setattr(owner, decision.method, _declining(decide, decision.decline))


def _declining(decide: Function, decline: Function) -> Function:
    @wraps(decide)
    def decide_unless_refused(*args: Any, **kwargs: Any) -> Any:
        errors = (each for each in (*args, *kwargs.values()) if isinstance(each, Exception))
        if any(map(was_refused, errors)):
            return decline(decide, *args, **kwargs)
        return decide(*args, **kwargs)

    setattr(decide_unless_refused, _MARK, True)
    return decide_unless_refused
