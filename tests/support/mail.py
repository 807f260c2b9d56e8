"""A function whose calls are parked, and a resource that is supervised."""

from cb_core import idempotency_key, park
from tests.support.calls import Down


class Mail:
    def __init__(self, breakers, fallback=park, name="mail", **options):
        self.sent, self.keys, self.bad, self.is_down = [], [], set(), False
        self.control, self.name = breakers.control, name

        @breakers.protect(name, fallback=fallback, **options)
        def send(to, **extras):
            self.keys.append(idempotency_key())
            if self.is_down or (isinstance(to, str) and to in self.bad):
                raise Down("no mail today")
            self.sent.append((to, extras) if extras else to)
            return "sent"

        self.send = send

    def park(self, *addresses, **extras):
        self.control.force_open(self.name)
        receipts = [self.send(to, **extras) for to in addresses]
        self.control.release(self.name)
        return receipts

    def queue(self, state=None):
        return [call.args[0] for call in self.control.parked(self.name, state=state)]


class Resource:
    """Its instances are "db1", "db2" and so on."""

    def __init__(self, breakers, name="db", log=None, **options):
        self.name, self.log, self.built, self.error = name, [] if log is None else log, 0, None
        self.component = breakers.supervise(name, start=self.start, stop=self.stop, **options)
        self.use = self.component.use

    def start(self):
        if self.error:
            raise self.error
        self.built += 1
        self.log.append(f"start {self.name}{self.built}")
        return f"{self.name}{self.built}"

    def stop(self, instance):
        self.log.append(f"stop {instance}")

    def get(self):
        with self.use() as instance:
            return instance

    def fail(self, error):
        try:
            with self.use():
                raise error
        except type(error) as caught:
            assert caught is error
