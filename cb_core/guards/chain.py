"""One breaker's guards in one process, in the order in which an attempt meets them."""

from cb_core.guards.bulkhead import Bulkhead
from cb_core.guards.pool import Pool
from cb_core.guards.retry import RetryBudget
from cb_core.guards.shedding import Shedder


class Guards:
    def __init__(
        self, shedder: Shedder, pool: Pool, bulkhead: Bulkhead, budget: RetryBudget
    ) -> None:
        self.shedder, self.pool, self.bulkhead, self.budget = shedder, pool, bulkhead, budget
        self.before_circuit = (shedder,)  # Asked while an operator has a rule.
        self.after_circuit = (pool, bulkhead)  # Asked if `Policy.has_guards`.
