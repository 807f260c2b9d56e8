"""Run the parts `limits`, `auto` and `cost`, or those named. It exits with 1 on a miss."""

import statistics
import sys
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import redis

from benchmarks import stores
from benchmarks.crew import Crew
from benchmarks.quota import workers
from tests.quotas.fleet import SKEWED, FixedWindow, TokenBucket, TooMany

WARM = 2  # Seconds that the share in use leaves out.
SECONDS = {5: 40, 50: 10, 500: 8}  # For each limit.
QUOTA, LEARNING, AUTO_SECONDS = 50, 10, 30
TIMED_RATE, TIMED_SECONDS = 500, 6


def verdict(text: str, is_met: bool) -> bool:
    print(f"{text}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def at_twice(
    crew: Crew, store: object, name: str, limit: str, quota: int, seconds: float, url: str = ""
) -> list[list[workers.Sent]]:
    """Return each worker's calls, with their times from the start."""
    begins = time.time() + 1
    running = [
        crew.send(n, workers.send, store, name, limit, 2 * quota * share, begins, seconds, url)
        for n, share in enumerate(SKEWED)
    ]
    return [[(at - begins, status) for at, status in each.result()] for each in running]


def limits(crew: Crew) -> Iterator[bool]:
    for kind in ("redis", "url-postgresql", "sqlite"):
        with stores.running(kind) as store:
            for limit, seconds in SECONDS.items():
                calls = at_twice(
                    crew, store.address, f"api{limit}", f"{limit}/s", limit, WARM + seconds
                )
                times = sorted(at for each in calls for at, _ in each)
                most = max(bisect_left(times, at + 1) - n for n, at in enumerate(times)) / limit
                used = sum(WARM <= at < WARM + seconds for at in times) / seconds / limit
                yield verdict(
                    f"{kind}, {limit}/s: busiest second {most:.0%}, {used:.1%} used, "
                    f"{len(calls[0]) / len(times):.0%} by the busiest worker",
                    most <= 1.05 and used >= 0.9,
                )
            passed = sum(crew.everyone(workers.run_jobs, store.address, "10/m", 5))
            yield verdict(f"{kind}, 10/m: {passed} of 40 jobs passed", passed == 10)


@contextmanager
def server(quota: Callable[[float], None]) -> Iterator[str]:
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            status, headers = 200, {}
            try:
                with lock:
                    quota(time.time())
            except TooMany as refusal:
                status, headers = 429, refusal.headers
            self.send_response_only(status)
            for name, value in {**headers, "Content-Length": "0"}.items():
                self.send_header(name, value)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{running.server_port}/"
        finally:
            running.shutdown()


def auto(crew: Crew) -> Iterator[bool]:
    with stores.running("redis") as store:
        for kind in (FixedWindow, TokenBucket):
            with server(kind(QUOTA, 1)) as url:
                seconds = LEARNING + AUTO_SECONDS
                calls = at_twice(crew, store.address, kind.__name__, "auto", QUOTA, seconds, url)
            statuses = [status for each in calls for at, status in each if at >= LEARNING]
            throttled = statuses.count(429) / len(statuses)
            used = statuses.count(200) / AUTO_SECONDS / QUOTA
            text = f"auto, {kind.__name__}: {throttled:.1%} got a 429, {used:.1%} used"
            yield verdict(text, throttled < 0.05 and used >= 0.85)


def cost(crew: Crew) -> Iterator[bool]:
    """A round trip is a request that Redis reads, so ours include all of the sync's."""
    with stores.running("redis") as store, redis.Redis.from_url(str(store.address)) as client:

        def reads() -> int:
            return int(client.info("stats")["total_reads_processed"])

        def measure(size: int, is_ours: bool) -> tuple[float, float]:
            begins, rate = time.time() + 1, TIMED_RATE / size
            given = store.address, is_ours, rate, begins, WARM + TIMED_SECONDS
            running = [crew.send(n, workers.time_calls, *given) for n in range(size)]
            time.sleep(begins + WARM - time.time())
            before = reads()
            time.sleep(TIMED_SECONDS - 0.1)
            trips = (reads() - before) / (TIMED_SECONDS - 0.1)
            times = [took for each in running for took in each.result()[int(WARM * rate) :]]
            return statistics.mean(times), trips

        for size in (1, crew.size):
            (ours, our_trips), (theirs, their_trips) = measure(size, True), measure(size, False)
            text = f"{size} worker(s): {ours * 1e6:.0f} µs a call, and limits {theirs * 1e6:.0f}"
            yield verdict(text, ours <= theirs / 5)
            text = f"{size} worker(s): {our_trips:.0f} trips a second, and limits {their_trips:.0f}"
            yield verdict(text, our_trips <= their_trips / 10)


def main(wanted: list[str]) -> bool:
    parts = {"limits": limits, "auto": auto, "cost": cost}
    with Crew(len(SKEWED)) as crew:
        met = [each for name in wanted or parts for each in parts[name](crew)]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
