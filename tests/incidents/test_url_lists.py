"""However a list of receivers is typed, no URL is sent as a part of another."""

import pytest

from cb_core import ConfigError, Registry
from cb_core.registry import UncheckedUrls
from tests.incidents.conftest import Webhook
from tests.support.http import serve


class Recording(Webhook):
    def do_POST(self):
        self.server.paths.append(self.path)
        super().do_POST()


@pytest.fixture
def hook():
    with serve(handler=Recording) as server:
        server.paths, server.urls = [], [f"json://{server.name}/{path}" for path in ("a", "secret")]
        yield server


@pytest.mark.parametrize("typed", ["{};{}", "{} ; {};", "{},{},", ", {}, {} ,\n", "{}|{}"])
def test_any_usual_separator_will_do(make_registry, hook, typed):
    results = make_registry(notify=typed.format(*hook.urls)).control.send_test_notification()
    assert results == {"URL 1 (json)": None, "URL 2 (json)": None}
    assert hook.paths == ["/a", "/secret"]


@pytest.mark.parametrize("typed", ["{}{}", "{}&{}", '{}","{}', "{}?method=post&{}"])
def test_urls_that_run_together_are_refused_and_never_sent(make_registry, hook, typed):
    with pytest.raises(ConfigError, match="URL number 1 has another URL inside it") as raised:
        Registry(notify=typed.format(*hook.urls))
    assert "/secret" not in str(raised.value)
    breakers = make_registry(notify=UncheckedUrls(typed.format(*hook.urls)))  # As under Django.
    assert all(breakers.control.send_test_notification().values())
    assert hook.paths == []


def test_a_url_may_be_the_value_of_an_option(make_registry, hook):
    breakers = make_registry(notify=f"{hook.urls[0]}?:link=https://shop.example/status")
    assert breakers.control.send_test_notification() == {"URL 1 (json)": None}
