"""`ProtectedEmailBackend`, against a real SMTP server."""

import smtplib
from email.message import MIMEPart
from email.mime.image import MIMEImage

import django
import pytest
from django.core import mail
from django.core.checks import run_checks
from django.core.mail.backends.base import BaseEmailBackend
from django.utils.translation import gettext_lazy

import cb_django.mail
from cb_core import ParkError, RejectedError
from tests.support.smtp import Smtp

pytestmark = [
    pytest.mark.django_db,
    # Django 6.1 deprecates fail_silently and get_connection, which projects still use.
    pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore::DeprecationWarning"),
]
BACKEND = "cb_django.mail.ProtectedEmailBackend"


@pytest.fixture
def smtp(settings):
    server = Smtp()
    address = {"host": "127.0.0.1", "port": server.port}
    settings.MAILERS = {"default": {"BACKEND": BACKEND, "OPTIONS": address}}
    if django.VERSION < (6, 1):
        del settings.MAILERS
        settings.EMAIL_BACKEND = BACKEND
        settings.EMAIL_HOST, settings.EMAIL_PORT = address.values()
    cb_django.mail._protected.cache_clear()
    yield server
    server.stop()


@pytest.fixture
def parks(settings):
    settings.CIRCUIT_BREAKERS = {"MAIL": {"park": "yes"}}


def send(to="ann@shop.invalid", **options):
    return mail.send_mail("Hello", "Text", "shop@shop.invalid", [to], **options)


def test_a_batch_shares_one_connection_and_each_message_counts(smtp, breakers):
    smtp.start()
    assert mail.send_mass_mail([("Hi", "Text", None, [f"{n}@shop.invalid"]) for n in "abc"]) == 3
    assert (len(smtp.connections), breakers.control.status("mail").calls) == (1, 3)


def test_an_outage_opens_it_and_existing_handlers_catch_the_rejection(smtp, breakers):
    for _ in range(3):
        pytest.raises(ConnectionRefusedError, send)
    assert [send(fail_silently=True) for _ in range(3)] == [0] * 3
    for _ in range(2):
        with pytest.raises(smtplib.SMTPException) as caught:
            send()
        assert isinstance(caught.value, RejectedError)
    assert breakers.control.status("mail").failures == 5


def test_a_refused_recipient_or_header_is_no_outage_and_is_not_parked(smtp, parks, breakers):
    smtp.start()
    for _ in range(6):
        pytest.raises(smtplib.SMTPRecipientsRefused, send, "nobody@shop.invalid")
        assert send("nobody@shop.invalid", fail_silently=True) == 0
        with pytest.raises(ValueError):
            mail.send_mail("Two\nlines", "", None, ["a@shop.invalid"], fail_silently=True)
    assert (send(), breakers.control.status("mail").failures) == (1, 0)
    assert breakers.control.parked() == []


def test_mail_sent_in_an_outage_arrives_whole_after_it(smtp, parks, breakers):
    message = mail.EmailMultiAlternatives(
        gettext_lazy("Yes"),
        "Caf\xe9",
        "shop@shop.invalid",
        ["ann@shop.invalid"],
        bcc=["secret@shop.invalid"],
        cc=["cc@shop.invalid"],
        reply_to=["help@shop.invalid"],
        headers={"X-Order": "7"},
    )
    message.attach_alternative("<p>Caf\xe9</p>", "text/html")
    message.attach("bill.pdf", bytes(range(256)), "application/pdf")
    if django.VERSION < (6, 0):
        logo = MIMEImage(b"\x89PNG", "png")
    else:
        (logo := MIMEPart()).set_content(b"\x89PNG", "image", "png")
    logo["Content-ID"] = "<logo>"
    message.attach(logo)
    assert [message.send(), *(send() for _ in range(6))] == [1] * 7
    assert message.extra_headers == {"X-Order": "7"}

    smtp.start()
    breakers.control.reset("mail")
    assert breakers.control.replay().delivered == 7
    recipients, arrived = smtp.received[0]
    assert recipients == ["ann@shop.invalid", "cc@shop.invalid", "secret@shop.invalid"]
    assert "secret" not in arrived.as_string()
    shown = [arrived[key] for key in ("Subject", "Reply-To", "X-Order")]
    assert shown == ["Yes", "help@shop.invalid", "7"]
    parts = [part for part in arrived.walk() if not part.is_multipart()]
    assert [part.get_content().strip() for part in parts[:2]] == ["Caf\xe9", "<p>Caf\xe9</p>"]
    assert [part.get_content() for part in parts[2:]] == [bytes(range(256)), b"\x89PNG"]
    assert (parts[2].get_filename(), parts[3]["Content-ID"]) == ("bill.pdf", "<logo>")


def test_an_open_connection_parks_too(smtp, parks, breakers):
    with mail.get_connection() as connection:
        assert send(connection=connection) == 1
        smtp.start()
        assert send(connection=connection) == send(connection=connection) == 1
    assert (len(breakers.control.parked()), len(smtp.received), len(smtp.connections)) == (1, 2, 1)


def test_what_cannot_be_parked_is_not_lost_silently(smtp, parks, breakers, caplog):
    class Signed(mail.EmailMessage):
        def message(self, **options):
            return super().message(**options)

    pytest.raises(ConnectionRefusedError, Signed(to=["a@shop.invalid"]).send)
    assert "Signed builds its messages in a way of its own" in caplog.text
    large = mail.EmailMessage(to=["a@shop.invalid"], attachments=[("a.bin", bytes(7 * 2**20))])
    pytest.raises(ParkError, large.send)
    assert breakers.control.parked() == []


def test_a_connection_with_its_own_server_has_its_own_breaker_and_keeps_its_password(
    smtp, parks, breakers
):
    own = mail.get_connection(host="localhost", port=smtp.port, password="hunter2")
    pytest.raises(ConnectionRefusedError, send, connection=own)
    assert breakers.control.status("mail/localhost").failures == 1
    assert breakers.control.parked() == []


class Api(BaseEmailBackend):
    """Like a provider's HTTP backend, it has nothing to open and takes no headers."""

    is_down = False

    def __init__(self, **options):
        super().__init__()

    def send_messages(self, messages):
        if Api.is_down:
            raise ConnectionRefusedError
        if messages[0].extra_headers:
            raise ValueError("extra_headers are not supported")
        return 1


def test_opening_a_connection_is_no_success(smtp, settings, breakers, monkeypatch):
    settings.CIRCUIT_BREAKERS = {"MAIL": {"wraps": f"{__name__}.Api"}}
    monkeypatch.setattr(Api, "is_down", True)
    for _ in range(5):
        with mail.get_connection() as connection:
            pytest.raises(ConnectionRefusedError, send, connection=connection)
    status = breakers.control.status("mail")
    assert (status.state, status.calls, status.failures) == ("open", 5, 5)


def test_only_smtp_is_given_headers_of_ours(smtp, settings):
    settings.CIRCUIT_BREAKERS = {"MAIL": {"wraps": f"{__name__}.Api", "park": True}}
    assert send() == 1


def test_a_timeout_of_its_own_does_not_keep_a_message_from_being_parked(smtp, parks, breakers):
    assert send(connection=mail.get_connection(timeout=3)) == 1
    pytest.raises(ConnectionRefusedError, send, auth_user="bob", auth_password="hunter2")
    assert len(breakers.control.parked()) == 1


if django.VERSION >= (6, 1):  # MAILERS came with it.

    def test_each_mailer_has_a_breaker_of_its_own(smtp, parks, settings, breakers):
        settings.MAILERS = {**settings.MAILERS, "News": settings.MAILERS["default"]}
        assert [send(using="News") for _ in range(6)] == [1] * 6
        smtp.start()
        assert (send(), len(smtp.received)) == (1, 1)
        breakers.control.reset("mail/news")
        assert breakers.control.replay().delivered == 6


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (True, "must be a dict"),
        ({"parc": True}, "did you mean park"),
        ({"wraps": "no.such.Backend"}, "Cannot import"),
        ({"wraps": BACKEND}, "expected a real backend"),
    ],
)
def test_a_wrong_setting_fails_the_check(smtp, settings, given, message):
    settings.CIRCUIT_BREAKERS = {"MAIL": given}
    (found,) = run_checks(tags=["breakers"])
    assert (found.id, message in found.msg) == ("cb_django.E008", True)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"MAIL": {"park": True}}, "W010"),
        ({"REPLICAS": ["other"]}, "W010"),
        ({"OUTGOING": {"https://a.invalid": "a"}}, "E006"),
    ],
)
def test_a_setting_that_can_do_nothing_is_reported(settings, given, expected):
    settings.CIRCUIT_BREAKERS = given
    assert [found.id for found in run_checks(tags=["breakers"])] == [f"cb_django.{expected}"]
