"""An operator's last order to a supervised component, as the store keeps it."""

from typing import NamedTuple

from cb_core.fleet import codec


class Order(NamedTuple):
    timestamp: float = 0.0  # A worker that sees a new one drops its instance.
    stopped: bool = False
    actor: str = ""
    reason: str = ""

    def write(self) -> str:
        return codec.dump(dict(zip(("edition", *self._fields[1:]), self, strict=True)))

    @classmethod
    def read(cls, data: str) -> "Order":
        fields = codec.load(data)
        texts = (codec.text(fields, key) for key in ("actor", "reason"))
        timestamp = codec.number(fields, "edition", 0)
        return cls(timestamp, codec.get(fields, "stopped", bool, False), *texts)


NO_ORDER = Order()
