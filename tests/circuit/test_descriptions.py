"""What is recorded of a failure. Its text is left out unless the registry asks for it."""

import errno
import ssl
import urllib.error

import pytest

from cb_core import RESTART, ComponentUnavailableError
from tests.support.calls import fail, rejection
from tests.support.mail import Resource

TEXTS = [
    "no mailbox for zoe@example.com",
    "Failing row contains (7, Zoe, 1990-01-01).",
    "[SQL: INSERT INTO people VALUES (?)] [parameters: ('Zoe',)]",
    "The AWS Access Key Id AKIAEXAMPLEZOEEXAMPL does not exist",
    "AccountName=shop;AccountKey=Zoe/short+key==",
]


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize("text", TEXTS)
def test_a_text_reaches_no_status_event_log_or_rejection(breakers, events, caplog, text):
    fail(breaker := breakers.get("crm", failure_threshold=1), error=ValueError(text))
    refusal, control = rejection(breaker), breakers.control
    assert refusal.last_error == control.status("crm").last_error == "ValueError"
    recorded = [control.history("crm"), control.failures(), control.incidents(), refusal]
    described = [getattr(e, key, "") for e in events for key in ("description", "last_error")]
    assert "zoe" not in f"{recorded}{described}{caplog.text}".lower()


@pytest.mark.parametrize(
    ("error", "description"),
    [
        (
            OSError(errno.ECONNREFUSED, "to zoe", "/home/zoe"),
            f"ConnectionRefusedError (errno {errno.ECONNREFUSED}, Connection refused)",
        ),
        (
            caused(RuntimeError("zoe"), OSError(errno.ENOSPC, "zoe")),
            f"RuntimeError (OSError, errno {errno.ENOSPC}, No space left on device)",
        ),
        (
            urllib.error.HTTPError("http://a/zoe", 503, "zoe", None, None),
            "HTTPError (HTTP 503, Service Unavailable)",
        ),
        (urllib.error.HTTPError("http://a/zoe", 599, "zoe", None, None), "HTTPError (HTTP 599)"),
        (ssl.SSLError(1, "zoe"), "SSLError"),  # Its number is OpenSSL's, and no errno.
        (OSError(4111111111111111, "zoe"), "OSError"),
        (ExceptionGroup("zoe", [KeyError("zoe")]), "ExceptionGroup (KeyError)"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_status_or_errno_is_given_in_its_standard_words(breakers, error, description):
    fail(breakers.get("crm"), error=error)
    assert breakers.control.status("crm").last_error == description


def test_the_note_of_a_permit_is_a_text_too(make_registry):
    for error_text, expected in [("off", ""), (" On ", ": no stock for zoe")]:
        breakers = make_registry(error_text=error_text)
        breakers.get("stock").acquire().failure("no stock for zoe")
        assert breakers.control.status("stock").last_error == f"marked as a failure{expected}"


def test_error_text_records_it_scrubbed_and_still_tells_no_other_caller(make_registry, caplog):
    breakers = make_registry(error_text=True)
    breaker = breakers.get("crm", failure_threshold=1)
    fail(breaker, error=ValueError("zoe at https://crm.example/people?key=hunter2"))
    expected = "ValueError: zoe at https://crm.example"
    assert breakers.control.status("crm").last_error == expected
    assert breakers.control.failures()[0].sample == expected
    for _ in range(2):  # The second is refused on the fast path.
        assert rejection(breaker).last_error == "ValueError"
    assert "Last error: ValueError" in caplog.text
    assert "zoe" not in caplog.text


def test_nor_does_a_component_tell_the_next_caller(make_registry, caplog):
    breakers = make_registry(error_text=True)
    database = Resource(breakers, on={Exception: RESTART})
    database.fail(ValueError("zoe"))
    with pytest.raises(ComponentUnavailableError) as caught:
        database.get()
    assert caught.value.last_error == "ValueError"
    assert breakers.control.components()[0].workers[0].last_error == "ValueError: zoe"
    assert "zoe" not in caplog.text


def test_a_bug_in_a_listener_is_logged_by_type_and_place(breakers, caplog):
    breakers.subscribe(lambda event: {}[str(event.error)])
    fail(breakers.get("crm"), error=ValueError("zoe"))
    assert f"raised KeyError at {__file__}:" in caplog.text
    assert "zoe" not in caplog.text
