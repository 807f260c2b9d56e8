"""An operator's last order to a supervised component, as the store keeps it."""

from typing import NamedTuple

from cb_core.fleet import stored


class Order(NamedTuple):
    edition: float = 0.0  # A worker that sees a new one drops its instance.
    stopped: bool = False
    actor: str = ""
    reason: str = ""

    def write(self) -> str:
        return stored.dump(self._asdict())

    @classmethod
    def read(cls, data: str) -> "Order":
        fields = stored.load(data)
        texts = (stored.text(fields, key) for key in ("actor", "reason"))
        edition = stored.number(fields, "edition", 0)
        return cls(edition, stored.get(fields, "stopped", bool, False), *texts)


NO_ORDER = Order()
