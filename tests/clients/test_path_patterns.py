"""Patterns in `OUTGOING` that have a path."""

from contextlib import closing

import pytest

from cb_core import ConfigError, RejectedError, find_rejection
from tests.clients.test_instrument import every_client, get  # noqa: F401
from tests.support.http import names


def called(breakers):
    return {status.name: status.calls for status in breakers.control.statuses() if status.calls}


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://API.invalid/search", "api.invalid:443/search..."),
        ("https://api.invalid/search/secret?q=secret", "api.invalid:443/search..."),
        ("https://api.invalid/se%61rch", "api.invalid:443/search..."),
        ("https://api.invalid/search/health", None),
        ("https://api.invalid/Search", "api.invalid:443"),
        ("https://api.invalid/v1/search", "api.invalid:443"),
        ("https://api.invalid?next=/search", "api.invalid:443"),
        ("https://api.invalid:8443/users/7/orders", "orders"),
        ("https://api.invalid/users/7/orders", "api.invalid:443"),
        ("https://api.invalid/b%C3%BCcher", "api.invalid:443/b\xfccher"),
        ("https://api.invalid/@scope/a", "npm/api.invalid:443/@scope/..."),
        ("https://eu.cdn.invalid/Img/1.png", "eu.cdn.invalid:443/img/....png"),
        ("https://eu.cdn.invalid/other", None),
    ],
)
def test_the_first_pattern_that_fits_wins(breakers, get, url, expected):  # noqa: F811
    patterns = {
        "api.invalid/search/health": "off",
        "API.invalid/search*": {},
        "api.invalid:8443/users/*/orders": "orders",
        "api.invalid/b\xfccher": {},
        "api.invalid/@scope/*": {"group": "npm"},
        "*.cdn.invalid/Img/*.png": {},
        "api.invalid/*": {},
    }
    with breakers.instrument(patterns):
        get(url)
    assert called(breakers) == ({expected: 1} if expected else {})


@every_client
def test_each_path_keeps_its_breaker_on_the_fast_path(breakers, server, kind):
    patterns = {f"{server.name}/200/off": "off", f"{server.name}/200/a*": {}, "*": {}}
    with breakers.instrument(patterns), closing(kind()) as client:
        for path in ("/200/a1?x=1", "/200/off?x=/a", "/200/b", "/200/a%202") * 3:
            client.send(server.url + path)
        assert called(breakers) == {f"{server.name}/200/a...": 6, server.name: 3}
        breakers.control.force_open(f"{server.name}/200/a...")
        pytest.raises(RejectedError, client.send, f"{server.url}/200/a")
        assert client.send(f"{server.url}/200/b").status == 200


@every_client
@pytest.mark.parametrize("hops", ["/303?Location=/200", "/303?Location=/302%3FLocation%3D/200"])
def test_the_refused_redirect_of_an_unprotected_write_is_no_rejection(breakers, server, kind, hops):
    with breakers.instrument({f"{server.name}/200*": "pages"}), closing(kind()) as client:
        breakers.control.force_open("pages")
        with pytest.raises(Exception, match="refused its redirect") as caught:
            client.send(server.url + hops, "POST")
        assert find_rejection(caught.value) is None
        pytest.raises(RejectedError, client.send, server.url + hops)


def test_a_pattern_for_one_host_is_never_capped(make_registry, get):  # noqa: F811
    breakers = make_registry(max_breakers=1)
    with breakers.instrument({"api.invalid/a*": {}, "api.invalid/b*": {}}):
        get("http://api.invalid/a"), get("http://api.invalid/b")
    assert names(breakers) == ["api.invalid:80/a...", "api.invalid:80/b..."]


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"https://a.invalid/hunter2": {}}, "no scheme"),
        ({"bob:hunter2@a.invalid/a": {}}, "no user"),
        ({"bob:hunter2/x@a.invalid/a": {}}, "one host"),
        ({"a.invalid/a?key=hunter2": {}}, "no query"),
        ({"a.invalid?key=hunter2": {}}, "no query"),
        ({"a.invalid/a#hunter2": {}}, "no query"),
        ({"/search*": {}}, "one host"),
        ({"a.invalid/a, b.invalid/b": {}}, "one host"),
        ({"a.invalid/": {}}, "leave out the slash"),
        ({"10.0.0.0/8": {}}, r"10\.\*"),
        ({"a.invalid": {}, "a.invalid/a*": {}}, "can never match, since 'a.invalid' comes"),
        ({"*/a*": {}, "a.invalid:80/a/b": {}}, r"since '\*/a\*' comes.*for 'a.invalid:80/a/b'"),
        ({"a.invalid/*": {}, "a.invalid": {}}, "can never match"),
        ({"a.invalid/a*": {}, "a.invalid/A*": {}}, "same name"),
    ],
)
def test_a_wrong_pattern_is_refused_with_its_cause(breakers, patterns, message):
    with pytest.raises(ConfigError, match=message) as caught:
        breakers.instrument(patterns).__exit__()
    assert "hunter2" not in str(caught.value)
