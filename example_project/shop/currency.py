"""Stands for a package that we do not own. It has no breaker, and `OUTGOING` finds its calls."""

import json
import urllib.request

from example_project import environment

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def dollars_per_euro() -> float | None:
    url = environment.UPSTREAM_URL.replace("127.0.0.1", "localhost") + "/exchange"
    try:
        with _opener.open(url, timeout=0.3) as response:
            return float(json.load(response)["USD"])
    except OSError:
        return None
