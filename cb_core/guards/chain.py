"""One breaker's guards in one process, in the order in which an attempt meets them."""

from cb_core.guards.bulkhead import Bulkhead
from cb_core.guards.host_slots import HostSlots
from cb_core.guards.pool import Pool
from cb_core.guards.retry import RetryBudget
from cb_core.guards.shedding import Shedder
from cb_core.util.process import Locked


class Guards:
    def __init__(self, name: str, shedder: Shedder, host_slots: HostSlots, locked: Locked) -> None:
        self.shedder = shedder
        self.pool = Pool(name, locked)
        self.bulkhead = Bulkhead(host_slots, locked)
        self.budget = RetryBudget(locked)
        self.before_circuit = (shedder,)  # Asked while an operator has a rule.
        self.after_circuit = (self.pool, self.bulkhead)  # Asked if `Policy.has_guards`.
