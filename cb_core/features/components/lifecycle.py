"""One component's state in one process, and its transitions. Callers must hold the lock."""

from collections import deque
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Annotated, Any, NamedTuple

from cb_core.circuit.libraries import as_rejection
from cb_core.circuit.outcomes import describe, without_text
from cb_core.features.components.plan import ESCALATE, RESTART, STOP, Directive, Plan
from cb_core.fleet import codec
from cb_core.fleet.codec import Form, Moment
from cb_core.fleet.records import NewestRecords
from cb_core.util.clock import backoff
from cb_core.util.process import Latch, chance
from cb_core.worker.context import WorkerContext

IDLE, RUNNING, RESTARTING, STOPPED = "idle", "running", "restarting", "stopped"
_MAX_HANDLED = 256


class Order(NamedTuple):
    """An operator's last order to a component."""

    timestamp: float = 0.0  # A worker that sees a new one drops its instance.
    stopped: bool = False
    actor: str = ""
    reason: str = ""

    def as_stored(self, offset: float) -> tuple[str, None]:
        return codec.dump(codec.write(self)), None


NO_ORDER = Order()


class OrderRecords(NewestRecords[Order]):
    kind = "order"
    by_operators = True

    def read(self, name: str, data: str) -> Order:
        return codec.read(Order, codec.load(data))

    def in_force(self) -> list[str]:
        return [name for name, order in self.items() if order.stopped]


class Summary(NamedTuple):
    """What operators are told of a component in one worker."""

    state: str
    since: Moment
    retry_at: Moment
    restarts: int = 0
    reason: str = ""  # Why it stopped by itself.
    last_error: str = ""
    parent: str = ""
    order: float = 0.0  # The timestamp of the last one that it has obeyed.


_SUMMARIES = Form(
    dict[str, dict[str, Any]],
    lambda given, offset: {name: codec.read(Summary, given[name], offset) for name in given},
    lambda known, offset: {name: codec.write(known[name], offset) for name in known},
)


@dataclass
class WorkerPage:
    """One worker's components, as it publishes them."""

    at: Moment = -inf
    service: str = ""
    components: Annotated[Mapping[str, Summary], _SUMMARIES] = field(default_factory=dict)
    live_until: float = -inf  # On the store's clock. After that, the worker has ended or is idle.

    def __post_init__(self) -> None:
        if self.live_until == -inf:  # The first release did not say.
            self.live_until = self.at + 75


@dataclass(eq=False, repr=False)
class Instance:
    """What one `start` built. A child counts as a user of its parent, so it is stopped first."""

    lifecycle: "Lifecycle"
    resource: Any
    parent: "Instance | None"
    loop: str | None  # The kind of event loop that it was built on.
    users: int = 1
    stopping: Awaitable[object] | None = None  # What an async `stop` returned, until it is awaited.

    def release(self) -> None:
        self.users -= 1
        if not self.users and self.lifecycle.instance is not self:
            self.lifecycle.to_stop.append(self)

    def is_current_for(self, directive: Directive) -> bool:
        """Tell whether the instance that a failure concerns is still the one in use."""
        if directive is ESCALATE and self.parent:
            return self.parent.is_current_for(RESTART)
        return self is self.lifecycle.instance


class Decision(NamedTuple):
    directive: Directive
    error: BaseException


class PendingStart(NamedTuple):
    ended: Latch
    until: float  # When it times out, and another caller may start one.
    generation: int


class Lifecycle:
    def __init__(
        self, plan: Plan, parent: "Lifecycle | None", orders: OrderRecords, context: WorkerContext
    ) -> None:
        self.locked = context.locked
        self._error_text = context.error_text
        self.plan = plan
        self.parent = parent
        self.now = context.now
        self.children: list[Lifecycle] = []
        self.to_stop: deque[Instance] = parent.to_stop if parent else deque()  # One for the tree.
        self.instance: Instance | None = None  # The instance that callers are handed.
        self.pending: PendingStart | None = None
        self.generation = 0  # Rises with each restart. A start from before that is discarded.
        self.failures = 0  # In a row, without a healthy life between them.
        self.retry_at = -inf  # When the cool-down after the last of them ends.
        self.order = NO_ORDER
        self._orders = orders
        self.gave_up = ""  # Why it stopped by itself.
        self.since = self.now()
        self.starts = 0
        self.last_error = ""
        self.parent_failed = False  # And this component has not started since.
        self.blocks = 0  # `with` blocks that are using it now.
        # Errors that descendants have handled, and that may still propagate through those blocks.
        self._handled: deque[BaseException] = deque(maxlen=_MAX_HANDLED)
        if parent:
            parent.children.append(self)

    @property
    def why_stopped(self) -> str:
        if self.order.stopped:
            why = f" ({self.order.reason})" if self.order.reason else ""
            return f"an operator stopped it{why}"
        return self.gave_up

    @property
    def state(self) -> str:
        if self.instance or self.why_stopped:
            return RUNNING if self.instance else STOPPED
        return RESTARTING if self.is_recovering else IDLE

    @property
    def is_recovering(self) -> bool:
        """Tell whether a failure is why it has no instance."""
        has_failed = self.failures or (self.parent and self.parent.is_recovering)
        return bool(has_failed and not self.instance)

    def summary(self) -> Summary:
        return Summary(
            state=self.state,
            since=self.since,
            retry_at=max(self.retry_at, self.since),
            restarts=max(0, self.starts - 1),
            reason=self.gave_up,
            last_error=self.last_error,
            parent=self.parent.plan.name if self.parent else "",
            order=self.order.timestamp,
        )

    def apply_orders(self) -> None:
        """Apply operators' restart and stop orders to its ancestors, and then to itself."""
        if self.parent:
            self.parent.apply_orders()
        order = self._orders.get(self.plan.name, NO_ORDER)
        is_new, self.order = order.timestamp > self.order.timestamp, order
        if is_new:
            self.reset()

    def reset(self) -> None:
        self.failures, self.retry_at, self.gave_up = 0, -inf, ""
        self.retire()

    def retire(self) -> None:
        """Hand the instance to nobody else, and have it stopped when its last user has left."""
        instance, self.instance, self.pending = self.instance, None, None
        self.generation, self.since = self.generation + 1, self.now()
        for child in self.children:
            child.parent_failed = self.is_recovering
            child.reset()
        if instance and not instance.users:
            self.to_stop.append(instance)

    def claim_start(self, now: float) -> PendingStart | None:
        """Let the caller start an instance, unless it is too soon or another caller is doing so."""
        if self.why_stopped or now < self.retry_at or (self.pending and now < self.pending.until):
            return None
        self.pending = PendingStart(Latch(), now + self.plan.start_timeout, self.generation)
        return self.pending

    def adopt(self, instance: Instance, pending: PendingStart) -> bool:
        """Make a new instance the present one, unless it came too late."""
        is_orphan = instance.parent and instance.parent is not instance.parent.lifecycle.instance
        if self.instance or pending.generation != self.generation or is_orphan:
            return False
        self.instance, self.since = instance, self.now()
        self.starts, self.parent_failed = self.starts + 1, False
        return True

    def end_block(self) -> None:
        self.blocks -= 1
        if not self.blocks:
            self._handled.clear()

    def decide(self, error: BaseException) -> Decision | None:
        """Return the most severe directive for an error, or for the members of a group."""
        decisions = [
            Decision(directive, each)
            for each in self.plan.members(error)
            if not (as_rejection(each) or any(each is other for other in self._handled))
            and (directive := self.plan.directive(each))
        ]
        ancestor = self.parent
        while ancestor:
            if ancestor.blocks:
                ancestor._handled.extend(decision.error for decision in decisions)
            ancestor = ancestor.parent
        return max(decisions, key=lambda each: list(Directive).index(each.directive), default=None)

    def fail(self, directive: Directive, error: BaseException) -> str:
        """Apply a directive, and return a line for the log if it changed anything."""
        self.last_error = describe(error, with_text=self._error_text)
        description = without_text(self.last_error)
        name = f"Component {self.plan.name!r}"
        if directive is ESCALATE and self.parent:
            # A parent whose `on` does not name the error restarts.
            decided = self.parent.plan.directive(error) or RESTART
            message = self.parent.fail(decided, error)
            return message and f"{name} escalated. {message}"
        if directive is RESTART and (seconds := self._cool_down()) is not None:
            return f"{name} restarts in {seconds:.1f} s, after {description}"
        if directive in (RESTART, STOP, ESCALATE):
            limit = f"it reached max_restarts={self.plan.max_restarts}"
            self.gave_up = limit if directive is RESTART else "it stopped after a failure"
            self.retire()
            return f"{name} is stopped until an operator restarts it: {self.gave_up}, {description}"
        return ""

    def _cool_down(self) -> float | None:
        """Return the time until the next start, or None if there is to be none."""
        plan, policy, now = self.plan, self.plan.cool_down, self.now()
        was_healthy = self.instance and now - self.since >= plan.healthy_after
        restarts = 0 if was_healthy else self.failures
        seconds = backoff(policy.reset_timeout, restarts, policy.longest_cool_down, policy.backoff)
        seconds *= 1 + chance.random() * policy.jitter
        self.failures, self.retry_at = restarts + 1, now + seconds
        if plan.max_restarts is not None and restarts >= plan.max_restarts:
            return None
        self.retire()
        return seconds
