import threading

from cb_core.stores import MemoryStore


class FaultyStore(MemoryStore):
    """A store behind the sync thread, which a test can break, freeze and watch."""

    shared = blocking = True

    def __init__(self, clock=None):
        super().__init__(clock)
        self.read_error = self.write_error = self.history_error = None
        self.thawed = threading.Event()
        self.thawed.set()
        self.threads = set()
        self.reads = self.publishes = self.closes = 0

    def _visit(self, error):
        self.threads.add(threading.current_thread())
        self.thawed.wait()
        if error:
            raise error

    def changes(self, since):
        self.reads += 1
        self._visit(self.read_error)
        return super().changes(since)

    def write(self, records, entries):
        self._visit(self.write_error)
        return super().write(records, entries)

    def publish(self, reports, entries):
        self._visit(self.write_error)
        self.publishes += bool(reports)
        super().publish(reports, entries)

    def pages(self, *arguments, **options):
        self._visit(self.read_error or self.history_error)
        return super().pages(*arguments, **options)

    def write_pages(self, pages, expected=None):
        self._visit(self.write_error or self.history_error)
        return super().write_pages(pages, expected)

    def close(self):
        self.closes += 1
