"""The options of a registry's methods, as keyword arguments. Only type checkers import this."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

from cb_core.calls.last_good import LastGood
from cb_core.circuit.keywords import Duration, Flag, PolicyFields
from cb_core.worker.ambient import Priority

if TYPE_CHECKING:
    from urllib3 import Retry, Timeout

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Fallback(Protocol[T_co]):
    """A function that takes the error, and then any arguments."""

    def __call__(self, error: Any, /, *args: Any, **kwargs: Any) -> T_co: ...


# The keys are exception types or tuples of them. A mapping's key type must match exactly, so any
# but `Any` would refuse a dict that was made beforehand.
ByError: TypeAlias = Mapping[Any, T]

_Predicate = Callable[[Any], object]
_Exceptions = type[BaseException] | str | Iterable[type[BaseException] | str] | _Predicate
_Answer = Fallback[object] | LastGood
_Limit = Duration | None


class CallSiteOptions(PolicyFields, total=False):
    """What every method takes, but for `fallback`."""

    failures: _Exceptions | None
    ignore: _Exceptions | None
    retry_on: _Exceptions | None
    is_failure: _Predicate | None
    probe: Flag
    priority: Literal["low", "normal", "critical"] | Priority | None
    own_connection: Flag


class ProtectOptions(CallSiteOptions, total=False):
    """Its `fallback` decides what `protect` returns, so that is a parameter of each overload."""

    key: Callable[..., object] | None


class Options(CallSiteOptions, total=False):
    """Those of `get` and `aiohttp_middleware`."""

    fallback: _Answer | ByError[_Answer] | None


class WrapOptions(Options, total=False):
    default_timeout: "_Limit | tuple[_Limit, _Limit] | list[Any] | Timeout"


class AdapterOptions(WrapOptions, total=False):
    pool_connections: int
    pool_maxsize: int
    max_retries: "int | Retry | None"
    pool_block: bool
