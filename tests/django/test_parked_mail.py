"""A provider gets the same request for a parked message as it does for a live one."""

import json
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler

import django
import pytest
from anymail.exceptions import AnymailCancelSend
from anymail.message import AnymailMessage, attach_inline_image
from anymail.signals import pre_send
from django.core import mail
from django.utils.translation import gettext_lazy

import cb_django.mail
from cb_core import ParkError, RejectedError
from cb_django.backends import stored_mail
from tests.django.test_mail import BACKEND, pytestmark  # noqa: F401
from tests.support.http import serve

TO = ["ann@shop.invalid"]


class Provider(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        reply = json.dumps({"messageId": "1"}).encode()
        self.send_response_only(201)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


@pytest.fixture
def provider(settings):
    with serve(handler=Provider) as server:
        settings.ANYMAIL = {
            "BREVO_API_KEY": "key",
            "BREVO_API_URL": f"http://{server.name}/",
            "SEND_DEFAULTS": {"tags": ["default"]},
        }
        if django.VERSION < (6, 1):
            settings.EMAIL_BACKEND = BACKEND
        else:
            settings.MAILERS = {"default": {"BACKEND": BACKEND}}
        wraps = "anymail.backends.brevo.EmailBackend"
        settings.CIRCUIT_BREAKERS = {"MAIL": {"park": True, "wraps": wraps}}
        cb_django.mail._protected.cache_clear()
        yield server


@pytest.fixture
def park_and_replay(provider, breakers):
    def park_and_replay(message):
        breakers.control.force_open("mail")
        assert message.send() == 1
        breakers.control.release("mail")
        return breakers.control.replay()

    return park_and_replay


@pytest.fixture
def before_sending():
    receivers = []
    yield lambda receiver: (receivers.append(receiver), pre_send.connect(receiver))
    for receiver in receivers:
        pre_send.disconnect(receiver)


def message_with(kind=mail.EmailMessage, **attributes):
    message = kind("Hello", "Text", to=TO)
    vars(message).update(attributes)
    return message


def rich():
    message = AnymailMessage(
        gettext_lazy("Yes"),
        "Caf\xe9",
        to=TO,
        metadata={"order": 7},
        send_at=datetime(2040, 1, 1, tzinfo=UTC),
        esp_extra={"batchId": "b"},
    )
    message.attach_alternative("<p>Caf\xe9</p>", "text/html")
    message.attach("bill.pdf", bytes(range(256)), "application/pdf")
    return message


class Welcome(mail.EmailMessage):
    template_id = 3

    @property
    def merge_global_data(self):
        return {"name": self.to[0]}


@pytest.mark.parametrize(
    "make",
    [
        lambda: message_with(from_email=None, template_id=3),
        lambda: message_with(tags=None),
        lambda: message_with(AnymailMessage),
        lambda: message_with(Welcome),
        lambda: message_with(content_subtype="html"),
        rich,
    ],
    ids=["template's sender", "no default tags", "unset options", "subclass", "html", "rich"],
)
def test_the_provider_gets_the_same_request(provider, park_and_replay, make):
    make().send()
    assert park_and_replay(make()).delivered == 1
    live, replayed = provider.bodies
    assert replayed == live


def test_an_inline_image_keeps_its_id():
    message = message_with()
    id = attach_inline_image(message, b"\x89PNG", "logo.png", "png")
    (image,) = stored_mail.read(stored_mail.write(message)).attachments
    assert (image["Content-ID"], image.get_payload(decode=True)) == (f"<{id}>", b"\x89PNG")


def test_an_attribute_that_we_do_not_know_comes_back(park_and_replay, before_sending):
    class Urgent(mail.EmailMessage):
        priority = "high"

    seen = []
    before_sending(lambda message, **_: seen.append((message.priority, message.campaign)))
    park_and_replay(message_with(Urgent, campaign=("spring", 2)))
    assert seen == [("high", ("spring", 2))]


def test_one_that_cannot_be_stored_is_sent_but_not_parked(provider, breakers):
    assert message_with(customer=object()).send() == 1
    breakers.control.force_open("mail")
    pytest.raises(ParkError, message_with(customer=object()).send)
    # SMTP would ignore these alternatives, and Anymail would send them.
    pytest.raises(RejectedError, message_with(alternatives=[("<p>", "text/html")]).send)
    assert breakers.control.parked() == []


def test_a_message_that_the_backend_does_not_send_stays_parked(
    park_and_replay, before_sending, breakers
):
    def cancel(**_):

        raise AnymailCancelSend

    before_sending(cancel)
    assert (park_and_replay(message_with()).delivered, len(breakers.control.parked())) == (0, 1)
