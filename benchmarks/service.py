"""A Flask service on two hosts, while each of its servers is frozen in turn.

Visitors arrive at a steady rate, whether or not earlier ones were served. It exits with 1 if a
figure misses its target.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product
from typing import Any, NamedTuple

import requests

from tests.e2e.hosts import two_hosts
from tests.support.web import get

RATE = 40  # Visits a second, over all pages and both hosts.
PATIENCE = 3.0  # Seconds within which a page counts as served.
WARM, FROZEN, RECOVERY = 5, 25, 12  # Seconds.
KEPT, SWITCH_SECONDS = 0.9, 1.0  # The targets.


class Visit(NamedTuple):
    at: float
    page: str
    status: int  # 0 if it did not come in time.


def visit(url: str, page: str, at: float) -> Visit:
    try:
        return Visit(at, page, get(url + page, timeout=PATIENCE).status_code)
    except requests.RequestException:
        return Visit(at, page, 0)


def traffic(urls: list[str], pages: list[str], seconds: float) -> list[Visit]:
    began, visits = time.monotonic(), []
    with ThreadPoolExecutor(int(RATE * (PATIENCE + 1))) as visitors:
        for number, (page, url) in zip(range(int(RATE * seconds)), cycle(product(pages, urls))):
            time.sleep(max(0, began + number / RATE - time.monotonic()))
            visits.append(visitors.submit(visit, url, page, number / RATE))
    return [each.result() for each in visits]


def last_other_than(status: int, visits: list[Visit]) -> float:
    return max((each.at for each in visits if each.status != status), default=0.0)


def freeze(service: Any, page: str) -> bool:
    pages = ["about", *service.servers]
    service.servers[page].freeze()
    others = [each for each in traffic(service.urls, pages, FROZEN) if each.page != page]
    service.servers[page].thaw()
    kept = sum(each.status == 200 for each in others) / len(others)
    back = last_other_than(200, traffic(service.urls, pages, RECOVERY))
    print(f"{page} frozen: {kept:.1%} of other pages served; all served {back:.1f} s after")
    return kept >= KEPT and back < RECOVERY - 2


def switch(service: Any) -> bool:
    service.admin("force_open", service.names["cache"])
    took = last_other_than(503, traffic(service.urls, ["cache"], 3))
    print(f"A switch in Django's admin: the last call passed {took:.2f} s after")
    return took <= SWITCH_SECONDS


def main() -> bool:
    with two_hosts() as service:
        traffic(service.urls, [*service.servers], WARM)
        met = [*(freeze(service, page) for page in service.servers), switch(service)]
    print(f"{met.count(False)} figure(s) miss their target.")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
