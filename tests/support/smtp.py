"""A real SMTP server on loopback that can be stopped and started."""

from email import message_from_bytes, policy

from aiosmtpd.controller import Controller

from tests.support.servers import free_port


class Smtp:
    def __init__(self):
        self.port, self.received, self.connections, self._controller = free_port(), [], set(), None

    def start(self):
        self._controller = Controller(self, "127.0.0.1", self.port, ready_timeout=60)
        self._controller.start()

    def stop(self):
        if self._controller:
            self._controller.stop()
        self._controller = None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.connections.add(session.peer)
        message = message_from_bytes(envelope.content, policy=policy.default)
        self.received.append((envelope.rcpt_tos, message))
        return "250 OK"
