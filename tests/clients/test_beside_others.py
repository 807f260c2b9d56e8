"""Libraries that hook the same clients see what they would without us, whichever came first."""

import json

import pytest

from tests.support.projects import python


@pytest.mark.slow
@pytest.mark.parametrize("library", ["opentelemetry", "sentry", "responses", "respx", "vcr"])
def test_beside(library, server):
    alone, *together = (
        json.loads(python("-m", "tests.clients.beside_others", library, order, server.url).stdout)
        for order in ("never", "before", "after")
    )
    requests = len(alone["answers"])
    assert alone["theirs"] and not alone["ours"]
    for each in together:
        assert (each["answers"], each["theirs"]) == (alone["answers"], alone["theirs"])
        if library == "responses":
            assert not each["ours"]
        elif library == "vcr":  # It replaces the method of httpx that we hook, and so hides some.
            assert each["ours"]
        else:
            assert each["ours"] == [[requests, requests // 2]]
