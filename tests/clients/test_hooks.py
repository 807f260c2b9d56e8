"""The hooks of `requests` and urllib3 beside mocks, boto3, copies and faults of our own."""

import copy
from contextlib import closing, contextmanager
from functools import partial

import boto3
import pytest
import requests
import requests_mock
import responses
from botocore import exceptions as aws
from botocore.config import Config
from requests.adapters import HTTPAdapter

from cb_core import RejectedError, find_rejection
from cb_core.calls.permit import CallPermit
from tests.clients import drivers
from tests.support.http import names


@pytest.fixture
def session():
    with requests.Session() as session:
        session.trust_env = False
        yield session


@contextmanager
def by_responses(session, url):
    with responses.RequestsMock() as mock:
        mock.get(url, status=503)
        yield


@contextmanager
def by_requests_mock(session, url):
    with requests_mock.Mocker() as mock:
        mock.get(url, status_code=503)
        yield


@contextmanager
def by_requests_mock_for_one_session(session, url):
    with requests_mock.Mocker(session=session) as mock:
        mock.get(url, status_code=503)
        yield


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("mock", [by_responses, by_requests_mock, by_requests_mock_for_one_session])
def test_a_mocked_request_passes_no_breaker(breakers, session, server, tally, mock, is_wrapped):
    url = f"{server.url}/200"
    with breakers.instrument({} if is_wrapped else {"*": "a"}):
        if is_wrapped:
            breakers.wrap(session, "a")
        with mock(session, url):
            assert [session.get(url).status_code for _ in range(6)] == [503] * 6
        assert session.get(url).status_code == 200
    assert tally() == (1, 0)


def test_an_adapters_class_is_restored_with_the_other_hooks(breakers, session, server):
    with breakers.instrument({"*": "a"}):
        session.get(f"{server.url}/200")
    assert not hasattr(HTTPAdapter.send, "__wrapped__")


def test_wrap_covers_methods_that_the_program_has_replaced(breakers, session, server, tally):
    adapter = session.get_adapter(server.url)
    adapter.send = partial(adapter.send)
    session.send = partial(session.send, stream=False)
    breakers.wrap(session, "a").get(f"{server.url}/500")
    assert tally() == (1, 1)


def test_wrap_covers_no_other_session_that_a_hook_uses(breakers, session, server, tally):
    with closing(drivers.Requests()) as other:
        hooks = {"response": lambda *_, **__: other.send(f"{server.url}/500") and None}
        breakers.wrap(session, "a").get(f"{server.url}/200", hooks=hooks)
    assert (server.hits, tally()) == (2, (1, 0))


def test_a_shallow_copy_of_a_wrapped_session_has_its_own_cookies(breakers, session, server, tally):
    other = copy.copy(breakers.wrap(session, "a"))
    other.cookies = requests.cookies.RequestsCookieJar()
    other.get(f"{server.url}/200?Set-Cookie=a=b")
    assert (dict(session.cookies), dict(other.cookies), tally()) == ({}, {"a": "b"}, (1, 0))


def test_an_adapter_that_changes_the_host_is_counted_once(breakers, session, server):
    class Mirror(HTTPAdapter):
        def send(self, request, **options):
            request = request.copy()
            request.url = f"{server.url}/200"
            return super().send(request, **options)

    session.mount("http://a.invalid", Mirror())
    with breakers.instrument({"*": {}}):
        session.get_adapter(server.url)  # The base class is hooked too.
        session.get("http://a.invalid/")
    assert names(breakers) == ["a.invalid:80"]


def test_a_probe_whose_body_is_cut_does_not_close_the_circuit(mount, server, events, clock):
    session = mount("a", failure_threshold=1)
    session.get(f"{server.url}/500")
    clock.advance(5)
    pytest.raises(requests.exceptions.ChunkedEncodingError, session.get, f"{server.url}/cut")
    assert "closed" not in [getattr(event, "new", None) for event in events]
    pytest.raises(RejectedError, session.get, f"{server.url}/200")


def test_boto3_is_refused_at_once_with_its_own_connection_error(breakers, server):
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    config = Config(proxies={}, defaults_mode="legacy", retries={"total_max_attempts": 3})
    aws_session = boto3.Session(region_name="us-east-1", **keys)
    breakers.control.force_open("s3")
    with (
        breakers.instrument({"*": "s3"}),
        closing(aws_session.client("s3", endpoint_url=server.url, config=config)) as s3,
        pytest.raises(aws.EndpointConnectionError) as caught,
    ):
        s3.list_buckets()
    assert find_rejection(caught.value).name == "s3"
    assert (server.hits, breakers.control.status("s3").rejections) == (0, 1)


@pytest.mark.parametrize("size", [None, 2])
def test_a_cut_download_from_s3_is_a_failure(breakers, server, tally, size):
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    aws_session = boto3.Session(region_name="us-east-1", **keys)
    s3 = aws_session.client("s3", endpoint_url=server.url, config=Config(proxies={}))
    with breakers.instrument({"*": "s3"}), closing(s3):
        body = s3.get_object(Bucket="cut", Key="a")["Body"]
        with pytest.raises((aws.IncompleteReadError, aws.ResponseStreamingError)):
            list(body.iter_chunks(size))
    assert tally() == (1, 1)


@pytest.mark.parametrize("kind", [drivers.Requests, drivers.Urllib3, drivers.Urllib])
@pytest.mark.parametrize(("step", "status"), [("responded", 503), ("success", 200)])
def test_a_fault_in_counting_fails_no_request(
    breakers, server, monkeypatch, caplog, kind, step, status
):
    with breakers.instrument({"*": {"shadow": True}}), closing(kind()) as client:
        monkeypatch.setattr(CallPermit, step, lambda *_, **__: 1 / 0)
        assert [client.send(f"{server.url}/{status}").body for _ in range(3)] == [b"hello"] * 3
    assert "The request is not counted" in caplog.text


@pytest.mark.parametrize("kind", [drivers.Requests, drivers.Urllib3, drivers.Urllib])
@pytest.mark.parametrize(
    "step",
    [
        "cb_core.outgoing.protection.CallSite.at_run_time",
        "cb_core.outgoing.protection.Exchange",
        "cb_core.outgoing.protection.Write",
        "cb_core.outgoing.protection.expected_redirect",
        "cb_core.outgoing.protection.remember",
    ],
)
def test_a_fault_in_finding_the_breaker_fails_no_request(
    breakers, server, monkeypatch, caplog, kind, step
):
    with breakers.instrument({"*": {"shadow": True}}), closing(kind()) as client:
        monkeypatch.setattr(step, lambda *_, **__: 1 / 0)
        assert client.send(f"{server.url}/200", method="POST").body == b"hello"
    assert (server.hits, "ZeroDivisionError" in caplog.text) == (1, True)
