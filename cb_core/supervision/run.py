"""One component's state in one process, and what moves it. All of it is used under the lock."""

from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from cb_core.circuit import machine
from cb_core.circuit.machine import Circuit, State
from cb_core.circuit.tally import Outcome
from cb_core.circuit.window import Counts
from cb_core.errors import as_rejection
from cb_core.fleet.order import NO_ORDER, Order
from cb_core.supervision.plan import ESCALATE, RESTART, STOP, Directive, Plan
from cb_core.util.latch import Latch
from cb_core.util.process import Locked, chance

IDLE, RUNNING, RESTARTING, STOPPED = "idle", "running", "restarting", "stopped"
_REMEMBERED = 256


@dataclass(eq=False)
class Life:
    """One instance. A child's life is a user of its parent's, so children are stopped first."""

    run: "Run"
    instance: Any
    parent: "Life | None"
    loop: str | None  # The kind of event loop that it was built on.
    users: int = 1
    stopping: Awaitable[object] | None = None  # Left for a caller who can await it.

    def release(self) -> None:
        self.users -= 1
        if not self.users and self.run.life is not self:
            self.run.to_stop.append(self)

    def answers_for(self, directive: Directive) -> bool:
        """Tell whether the instance that a failure concerns is still the one in use."""
        if directive is ESCALATE and self.parent:
            return self.parent.answers_for(RESTART)
        return self is self.run.life


class Verdict(NamedTuple):
    directive: Directive
    error: BaseException


class Build(NamedTuple):
    ended: Latch
    until: float  # Then another caller may try.
    era: int


class Run:
    def __init__(
        self,
        plan: Plan,
        parent: "Run | None",
        now: Callable[[], float],
        orders: Mapping[str, Order],
        locked: Locked,
    ) -> None:
        self.locked = locked
        self.plan = plan
        self.parent = parent
        self.now = now
        self.children: list[Run] = []
        self.to_stop: deque[Life] = parent.to_stop if parent else deque()  # One for the tree.
        self.life: Life | None = None  # The instance that callers are handed.
        self.build: Build | None = None
        self.era = 0  # A build from an earlier one is not wanted.
        self.circuit = Circuit()  # Open from a failure until the next has been healthy for long.
        self.order = NO_ORDER
        self._orders = orders
        self.gave_up = ""  # Why it stopped by itself.
        self.since = now()
        self.starts = 0
        self.last_error = ""
        self.fell_with_parent = False  # And has not been built since.
        self.blocks = 0  # That are using it now.
        # What its descendants have judged meanwhile, which may yet pass through those blocks.
        self._judged: deque[BaseException] = deque(maxlen=_REMEMBERED)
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
        if self.life or self.why_stopped:
            return RUNNING if self.life else STOPPED
        return RESTARTING if self.is_recovering else IDLE

    @property
    def is_recovering(self) -> bool:
        """Tell whether a failure is why it has no instance."""
        if self.life:
            return False
        is_own = self.circuit.state is not State.CLOSED
        return is_own or bool(self.parent and self.parent.is_recovering)

    @property
    def retry_at(self) -> float:
        return -inf if self.circuit.state is State.CLOSED else self.circuit.retry_at

    def obey(self) -> None:
        """Carry out what operators have ordered of it and of its ancestors."""
        if self.parent:
            self.parent.obey()
        order = self._orders.get(self.plan.name, NO_ORDER)
        is_new, self.order = order.edition > self.order.edition, order
        if is_new:
            self.start_afresh()

    def start_afresh(self) -> None:
        self.circuit, self.gave_up = Circuit(), ""
        self.retire()

    def retire(self) -> None:
        """Hand the instance to nobody else, and have it stopped when its last user has left."""
        life, self.life, self.build = self.life, None, None
        self.era, self.since = self.era + 1, self.now()
        for child in self.children:
            child.fell_with_parent = self.is_recovering
            child.start_afresh()
        if life and not life.users:
            self.to_stop.append(life)

    def adopt(self, life: Life, build: Build) -> bool:
        """Make a new instance the present one, unless it came too late."""
        is_orphan = life.parent and life.parent is not life.parent.run.life
        if self.life or build.era != self.era or is_orphan:
            return False
        self.life, self.since = life, self.now()
        self.starts, self.fell_with_parent = self.starts + 1, False
        return True

    def end_block(self) -> None:
        self.blocks -= 1
        if not self.blocks:
            self._judged.clear()

    def judge(self, error: BaseException) -> Verdict | None:
        """Return the gravest directive for an error, or for the members of a group."""
        verdicts = [
            Verdict(directive, each)
            for each in self.plan.members(error)
            if not (as_rejection(each) or any(each is other for other in self._judged))
            and (directive := self.plan.directive(each))
        ]
        ancestor = self.parent
        while ancestor:
            if ancestor.blocks:
                ancestor._judged.extend(verdict.error for verdict in verdicts)
            ancestor = ancestor.parent
        return max(verdicts, key=lambda each: list(Directive).index(each.directive), default=None)

    def fail(self, directive: Directive, error: BaseException, description: str) -> str:
        """Obey a directive, and return a line for the log if it changed anything."""
        self.last_error = description
        name = f"Component {self.plan.name!r}"
        if directive is ESCALATE and self.parent:
            # A parent with no word for it cannot know better than to begin again.
            decided = self.parent.plan.directive(error) or RESTART
            said = self.parent.fail(decided, error, description)
            return said and f"{name} escalated. {said}"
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
        plan, now = self.plan, self.now()
        was_healthy = self.life and now - self.since >= plan.healthy_after
        failure = Outcome(Counts(), now, now, jitter_draw=chance.random())
        before = Circuit() if was_healthy else self.circuit
        self.circuit, _ = machine.trip(before, "", failure, plan.cool_down)
        if plan.max_restarts is not None and self.circuit.failed_probes >= plan.max_restarts:
            return None
        self.retire()
        return self.circuit.retry_at - now
