"""What one breaker's guards keep in one process."""

from cb_core.guards.bulkhead import Bulkhead
from cb_core.guards.host_slots import HostSlots
from cb_core.guards.pool import Pool
from cb_core.guards.retry import Budget


class Guards:
    __slots__ = ("budget", "bulkhead", "pool")

    def __init__(self, name: str, host_slots: HostSlots) -> None:
        self.bulkhead = Bulkhead(host_slots)
        self.pool = Pool(name)
        self.budget = Budget()
