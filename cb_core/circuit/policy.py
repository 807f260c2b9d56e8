"""When a circuit opens, how it recovers, and the guards around a call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from cb_core.circuit.rates import read_rate_limit
from cb_core.util import values


@dataclass(frozen=True, slots=True)
class Policy:
    """Durations are seconds, and `None` turns a rule off. `FIELDS` explains each field."""

    failure_threshold: int | Literal["auto"] | None = "auto"
    failure_rate: float | None = 0.5
    minimum_calls: int = 20
    window: float = 60.0
    failure_budget: int | None = None
    slow_call: float | None = None
    slow_call_rate: float | None = 0.5
    failure_statuses: frozenset[int] = frozenset({408, *range(500, 600)})
    hung_after: float | None = 20.0
    reset_timeout: float = 5.0
    backoff: float = 2.0
    max_reset_timeout: float = 60.0
    jitter: float = 0.1
    half_open_max_calls: int = 1
    success_threshold: int = 1
    probe_timeout: float = 30.0
    ramp_up: float = 0.0
    shared: bool = True
    timeout: float | None = None
    max_concurrent: int | None = None
    max_wait: float = 0.0
    bulkhead: Literal["process", "host"] = "process"
    retries: int = 0
    retry_delay: float = 0.1
    retry_budget: float | None = 0.2
    objective: float = 0.9995
    deadline: float | None = None
    shadow: bool = False
    adaptive: bool = False
    alert: bool = True
    worker_share: float | None = 0.5
    rate_limit: str | None = None

    @property
    def has_guards(self) -> bool:
        has_limits = self.max_concurrent or self.rate_limit
        return bool(has_limits or self.timeout or self.retries or self.deadline)

    @property
    def lease(self) -> float:
        """How long a probe keeps its place: at least for as long as its guards let it run."""
        return max(self.probe_timeout, (self.timeout or 0) + self.max_wait)

    @property
    def longest_cool_down(self) -> float:
        return max(self.max_reset_timeout, self.reset_timeout)


class _PacedPolicy(Policy):
    """Nobody has set its cool-down, which may therefore follow the traffic."""

    __slots__ = ()


_COOL_DOWN = frozenset({"reset_timeout", "backoff", "max_reset_timeout"})


def in_effect(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adaptive control answers a share of errors, unless the fields say when that should open."""
    return {"failure_rate": None, **given} if given.get("adaptive") else given


def running_policy(given: Mapping[str, Any]) -> Policy:
    """Make the policy that a circuit runs by, from the fields that someone has set."""
    return (_PacedPolicy if _COOL_DOWN.isdisjoint(given) else Policy)(**in_effect(given))


def is_paced(rules: Policy) -> bool:
    return isinstance(rules, _PacedPolicy)


class Field(NamedTuple):
    """How one field of the policy is read, shown and explained."""

    read: Callable[[object], Any]
    show: Callable[[Any], str]
    help: str


def _or_off(reader: Callable[[object], Any], off: object = None) -> Callable[[object], Any]:
    return lambda value: off if values.is_off(value) else reader(value)


def _threshold(value: object) -> int | str:
    return "auto" if value == "auto" else values.count(value, "a whole number, auto or off")


def _scope(value: object) -> str:
    if value not in ("process", "host"):
        raise ValueError("expected process or host; max_concurrent gives the number of slots")
    return str(value)


def _objective(value: object) -> float:
    share = values.share(value)
    if share == 1:
        raise ValueError("it must be below 100%, which leaves no error budget")
    return share


def _backoff(value: object) -> float:
    factor = values.number(value)
    if not 1 <= factor <= 100:
        raise ValueError("it must be from 1 to 100")
    return factor


def _on_or_off(flag: bool) -> str:
    return "on" if flag else "off"


_time_or_none = _or_off(partial(values.duration, zero=True), 0.0)

FIELDS = {
    "failure_threshold": Field(
        _or_off(_threshold),
        str,
        "Open after this many failures in a row. Auto is five, which on a busy breaker must also "
        "last a second.",
    ),
    "failure_rate": Field(
        _or_off(values.share),
        values.show_share,
        "Open when this share of the calls in the window failed.",
    ),
    "minimum_calls": Field(
        values.count, str, "Calls that the window must hold before a share is judged."
    ),
    "window": Field(values.duration, values.show_duration, "How far back calls are counted."),
    "failure_budget": Field(
        _or_off(values.count),
        str,
        "Open after this many failures in the window, whatever succeeded between them.",
    ),
    "slow_call": Field(
        values.duration_or_off, values.show_duration, "A call that takes longer is slow."
    ),
    "slow_call_rate": Field(
        _or_off(values.share),
        values.show_share,
        "Open when this share of the calls in the window was slow.",
    ),
    "failure_statuses": Field(
        _or_off(values.statuses, frozenset()),
        values.show_statuses,
        "HTTP statuses that count as failures.",
    ),
    "hung_after": Field(
        values.duration_or_off,
        values.show_duration,
        "A call that is cancelled or aborted after this long counts as a failure. So does one that "
        "is still running, if it is also far slower than usual.",
    ),
    "reset_timeout": Field(
        values.duration, values.show_duration, "The cool-down before the first probe."
    ),
    "backoff": Field(
        _or_off(_backoff, 1.0),
        "{:.10g}".format,
        "Each failed probe multiplies the cool-down by this.",
    ),
    "max_reset_timeout": Field(values.duration, values.show_duration, "The longest cool-down."),
    "jitter": Field(
        _or_off(partial(values.share, zero=True), 0.0),
        values.show_share,
        "Each cool-down is lengthened at random by up to this share.",
    ),
    "half_open_max_calls": Field(values.count, str, "Probes that may run at once."),
    "success_threshold": Field(values.count, str, "Successful probes needed to close."),
    "probe_timeout": Field(
        values.duration,
        values.show_duration,
        "How long a probe may run before another call takes its place.",
    ),
    "ramp_up": Field(
        _time_or_none,
        values.show_duration,
        "After closing, admitted traffic rises to all of it over this time.",
    ),
    "shared": Field(
        values.flag,
        _on_or_off,
        "On: workers pool their failures and probe once. Off: each decides alone.",
    ),
    "timeout": Field(values.duration_or_off, values.show_duration, "The limit for one attempt."),
    "max_concurrent": Field(
        _or_off(values.count), str, "Calls that may run at once. Each takes a slot."
    ),
    "max_wait": Field(
        _time_or_none,
        values.show_duration,
        "How long a call waits for a slot, or for its turn under rate_limit, before it is refused.",
    ),
    "bulkhead": Field(
        _scope,
        str,
        "Whether slots are counted per process or per host.",
    ),
    "retries": Field(
        _or_off(partial(values.count, least=0, most=100), 0),
        str,
        "Further attempts after a failure.",
    ),
    "retry_delay": Field(
        _time_or_none,
        values.show_duration,
        "The longest pause before the first retry. It doubles for each further one.",
    ),
    "retry_budget": Field(
        _or_off(partial(values.share, zero=True)),
        values.show_share,
        "Retries are limited to this share of a worker's calls, once there have been ten.",
    ),
    "objective": Field(
        _objective, values.show_share, "The availability that reports measure against."
    ),
    "deadline": Field(
        values.duration_or_off,
        values.show_duration,
        "One limit for all the attempts and pauses of a call, and for the calls inside it.",
    ),
    "shadow": Field(
        values.flag,
        _on_or_off,
        "On: count what would be refused, and refuse nothing, unless an operator switches it.",
    ),
    "adaptive": Field(
        values.flag,
        _on_or_off,
        "On: find how much the dependency can take, and refuse the rest.",
    ),
    "alert": Field(values.flag, _on_or_off, "Off: its incidents are recorded, and sent to nobody."),
    "worker_share": Field(
        _or_off(values.share),
        values.show_share,
        "The most of a host's workers that overdue calls may hold. Further calls are refused.",
    ),
    "rate_limit": Field(
        _or_off(read_rate_limit),
        str,
        "The most calls that all workers together may make, such as 100/s. Auto follows the "
        "dependency's 429s.",
    ),
}


def read_fields(given: Mapping[str, object]) -> dict[str, Any]:
    """Check policy fields and return them as `Policy` holds them."""
    named = values.known_keys(given, FIELDS, "option")
    return {name: values.read(name, value, FIELDS[name].read) for name, value in named.items()}


def show_field(name: str, value: object) -> str:
    """Write a field's value as a person would type it."""
    return "off" if value is None else FIELDS[name].show(value)


def fields_as_json(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Write fields as JSON values that `read_fields` reads back."""
    return {
        name: show_field(name, value) if isinstance(value, frozenset) else value
        for name, value in fields.items()
    }


def show_stored(key: str, stored: object, if_damaged: str) -> str:
    try:
        return show_field(key, read_fields({key: stored})[key])
    except ValueError:
        return if_damaged
