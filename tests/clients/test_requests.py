import copy
import errno
import io
import pickle
import traceback

import pytest
import requests
import responses
import stripe
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth

from cb_core import CircuitOpenError, ConfigError, RejectedError, find_rejection
from tests.support import http
from tests.support.http import Canned, names
from tests.support.projects import script


def test_only_the_failing_host_opens_and_its_responses_reach_the_caller(mount, server):
    session = mount()
    with http.serve() as other:
        assert [session.get(f"{server.url}/503").text for _ in range(5)] == ["hello"] * 5
        with pytest.raises(requests.ConnectionError) as caught:
            session.get(f"{server.url}/200")
        assert session.get(f"{other.url}/200").ok
    assert isinstance(caught.value, CircuitOpenError)
    assert (caught.value.name, caught.value.last_error, server.hits) == (server.name, "HTTP 503", 5)
    assert str(caught.value).startswith(f"Breaker '{server.name}' refused")


@pytest.mark.parametrize(("status", "failures"), [(200, 0), (404, 0), (429, 0), (408, 1), (500, 1)])
@pytest.mark.parametrize("stream", [False, True])
def test_statuses(mount, server, tally, status, failures, stream):
    assert mount().get(f"{server.url}/{status}", stream=stream).content == b"hello"
    assert tally() == (1, failures)


def test_an_operator_can_make_429_count(mount, server, breakers, tally):
    breakers.control.tune(server.name, failure_statuses="429")
    mount().get(f"{server.url}/429")
    assert tally() == (1, 1)


def test_a_refused_connection_counts(mount, breakers, dead_port):
    with pytest.raises(requests.ConnectionError):
        mount().get(f"http://127.0.0.1:{dead_port}/")
    assert breakers.control.statuses()[0].last_error == (
        f"ConnectionError (ConnectionRefusedError, errno {errno.ECONNREFUSED}, Connection refused)"
    )


def test_the_fifth_timeout_reaches_its_caller(mount, server):
    session = mount(default_timeout=(30, "10ms"))
    for _ in range(5):
        with pytest.raises(requests.ReadTimeout):
            session.get(f"{server.url}/hang")
    with pytest.raises(RejectedError):
        session.get(f"{server.url}/hang")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("cut", requests.exceptions.ChunkedEncodingError),
        ("cut-chunks", requests.exceptions.ChunkedEncodingError),
        ("garbled", requests.exceptions.ContentDecodingError),
        ("stall", (requests.ConnectionError, requests.ReadTimeout)),
    ],
)
def test_a_broken_body_is_one_failure(mount, server, tally, path, error, stream):
    session = mount(failures=requests.RequestException)
    limit = 0.2 if path == "stall" else 30
    with (
        pytest.raises(error),
        session.get(f"{server.url}/{path}", stream=stream, timeout=limit) as r,
    ):
        list(r.iter_content(2))
    assert tally() == (1, 1)


def test_a_cut_in_the_raw_stream_counts(mount, server, tally):
    with mount().get(f"{server.url}/cut", stream=True) as response:
        assert isinstance(response.raw, urllib3.HTTPResponse)
        with pytest.raises(urllib3.exceptions.ProtocolError):
            response.raw.read()
    assert tally() == (1, 1)


@pytest.mark.parametrize("path", ["200", "chunks"])
def test_the_raw_stream_works_as_a_file_and_sets_cookies(mount, server, tally, path):
    session = mount()
    raw = session.get(f"{server.url}/{path}?Set-Cookie=a=b", stream=True).raw
    raw.auto_close = False
    with io.TextIOWrapper(raw, "ascii") as text:
        assert (text.read(), raw.tell(), raw.closed) == ("hello", 5, False)
    assert (raw.closed, session.cookies["a"], tally()) == (True, "b", (1, 0))


def test_the_raw_stream_decodes_when_it_is_told_to(mount, server, tally):
    with mount().get(f"{server.url}/garbled", stream=True) as response:
        response.raw.decode_content = True
        pytest.raises(urllib3.exceptions.DecodeError, response.raw.read)
    assert tally() == (1, 1)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("path", ["200", "chunks"])
@pytest.mark.parametrize(
    "use",
    [
        lambda response: response.content,
        lambda response: response.close(),
        lambda response: next(response.iter_content(1)),
        lambda response: response.status_code,
    ],
    ids=["read", "closed", "abandoned", "unread"],
)
def test_a_stream_that_did_not_break_is_one_success(mount, server, tally, path, use):
    use(mount().get(f"{server.url}/{path}", stream=True))
    assert tally() == (1, 0)


def test_a_stream_without_a_body_is_a_success(mount, server, tally):
    with mount().head(f"{server.url}/200", stream=True):
        assert tally() == (1, 0)


def test_a_streamed_probe_is_settled_by_its_headers(mount, server, breakers, clock):
    session = mount("a", failure_threshold=1)
    session.get(f"{server.url}/500")
    clock.advance(5)
    with session.get(f"{server.url}/cut", stream=True) as response:
        assert breakers.get("a").status().state == "closed"
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            _ = response.content
    assert breakers.get("a").status().state == "open"


def test_each_hop_counts_and_a_redirects_cut_body_is_forgiven_as_ever(mount, server, tally):
    assert mount().get(f"{server.url}/cut-redirect?Location=/200").ok
    assert tally() == (2, 1)


def test_a_refused_redirect_does_not_say_that_a_post_never_ran(mount, server, breakers):
    session = mount(lambda request: request.path_url[:4])
    breakers.control.force_open("/200")
    with pytest.raises(requests.ConnectionError, match="was sent") as caught:
        session.post(f"{server.url}/303?Location=/200")
    assert find_rejection(caught.value) is None
    with pytest.raises(RejectedError):
        session.get(f"{server.url}/303?Location=/200")


def test_the_callers_own_mistake_is_no_evidence(mount, server, tally):
    with pytest.raises(ValueError, match="timeout"):
        mount().get(server.url, timeout=-1)
    assert tally() == (0, 0)


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"Retry-After": "30"}, 30),
        ({"Retry-After": "7.5"}, 7.5),
        ({"Retry-After": "1"}, 5),
        ({"Retry-After": "86400"}, 60),
        (
            {
                "Retry-After": "Mon, 01 Jan 2001 00:00:40 GMT",
                "Date": "Mon, 01 Jan 2001 00:00:00 GMT",
            },
            40,
        ),
        *[({"Retry-After": junk}, 5) for junk in ("-1", "soon", "nan", "9" * 400, "1, 2")],
    ],
)
def test_retry_after_lengthens_the_cool_down(mount, server, breakers, headers, wait):
    session = mount("a", failure_threshold=2)
    session.get(f"{server.url}/503", params=headers)
    session.get(f"{server.url}/503")
    assert breakers.get("a").status().retry_after == wait


@pytest.mark.parametrize(
    ("options", "given", "sent"),
    [
        ({}, None, (3, 15)),
        ({}, 60, 60),
        ({"default_timeout": "2m"}, None, 120),
        ({"default_timeout": ["1", None]}, None, (1, None)),
        ({"default_timeout": None}, None, None),
    ],
)
def test_the_default_timeout(mount, options, given, sent):
    inner = Canned()
    mount(inner=inner, **options).get("http://a.invalid/", timeout=given)
    assert inner.options["timeout"] == sent


def test_retries_of_urllib3_are_one_call(mount, server, tally):
    session = mount(max_retries=urllib3.Retry(2, status_forcelist=[500]), pool_maxsize=3)
    with pytest.raises(requests.exceptions.RetryError):
        session.get(f"{server.url}/500")
    assert (server.hits, tally()) == (3, (1, 1))
    assert session.get_adapter(server.url).poolmanager.connection_pool_kw["maxsize"] == 3


def test_digest_authentication_does_not_slip_past_a_wrapped_adapter(mount, server, tally):
    mount(inner=HTTPAdapter()).get(f"{server.url}/digest", auth=HTTPDigestAuth("a", "b"))
    assert tally() == (2, 1)


def test_closing_closes_the_wrapped_adapter(mount):
    inner = Canned()
    mount(inner=inner).close()
    assert inner.closed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inner": Canned(), "max_retries": 2}, "Give max_retries to the inner adapter"),
        ({"inner": Canned}, "expected a requests adapter"),
        ({"retries": 2, "max_retries": 3}, "not both"),
        ({"pool_maxsze": 2}, "did you mean pool_maxsize"),
        ({"default_timeout": (1, 2, 3)}, "one to connect and one to read"),
        ({"group": "a*"}, "kept for patterns"),
    ],
)
def test_bad_options(breakers, options, message):
    with pytest.raises(ConfigError, match=message):
        breakers.adapter(**options)


def test_a_result_predicate_and_a_fallback(mount, server):
    def canned(error, request):
        response = requests.Response()
        response.status_code, response.raw = 200, io.BytesIO(b"spare")
        return response

    session = mount(is_failure=lambda r: r.text == "hello", failure_threshold=1, fallback=canned)
    assert [session.get(f"{server.url}/200").text for _ in range(2)] == ["hello", "spare"]


def test_names(mount, breakers):
    session = mount(inner=Canned())
    for url in ("https://Bob:pw@API.invalid./a?b", "https://api.invalid:443", "http://[::1]/"):
        session.get(url)
    mount(group=" Hooks", inner=Canned()).get("http://a.invalid:81/")
    mount("Billing", group="hooks", inner=Canned())
    mount(lambda request: request.method, inner=Canned()).put("http://a.invalid/")
    assert names(breakers) == [
        "[::1]:80",
        "api.invalid:443",
        "hooks/a.invalid:81",
        "hooks/billing",
        "put",
    ]


def test_a_host_that_makes_no_valid_name_is_protected_all_the_same(mount):
    session = mount(inner=Canned(), failure_threshold=1)
    url = f"http://down*{'.long-label' * 22}.invalid/"
    session.get(url)
    with pytest.raises(RejectedError):
        session.get(url)


def test_two_adapters_that_disagree_on_a_host_fail_no_request(mount, breakers, caplog):
    for window in (10, 20, 20):
        assert mount(inner=Canned(), window=window).get("http://a.invalid/").ok
    assert breakers.control.statuses()[0].policy.window == 10
    assert caplog.text.count("The first stands") == 1


def test_no_part_of_a_request_is_kept(mount, breakers, dead_port, caplog):
    session = mount(failure_threshold=1)
    url = f"http://bob:hunter2@127.0.0.1:{dead_port}/hunter2?key=hunter2"
    for expected in (requests.ConnectionError, RejectedError):
        with pytest.raises(expected) as caught:
            session.get(url)
    error = caught.value
    error.request = requests.Request("GET", url).prepare()
    kept = [pickle.dumps(error), repr(error), traceback.format_exception(error), caplog.text]
    assert "hunter2" not in str([*kept, breakers.control.statuses(), breakers.control.history()])
    clone = pickle.loads(pickle.dumps(error))
    assert (type(clone), str(clone), clone.errno) == (type(error), str(error), None)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_copied_session_uses_the_same_breakers(mount, server, clone):
    session = mount(failure_threshold=1)
    with clone(session) as other:
        other.get(f"{server.url}/500")
    with pytest.raises(RejectedError):
        session.get(server.url)


def test_a_session_pickled_to_another_process_uses_the_same_store(mount, make_registry, tmp_path):
    breakers = make_registry(f"sqlite:///{tmp_path}/b.db")
    breakers.control.force_open("a")
    source = (
        "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1])).get('http://127.0.0.1:1')"
    )
    done = script(source, pickle.dumps(mount("a", on=breakers)).hex(), status=1)
    assert "an operator forced it open" in done.stderr


def test_the_responses_mock_runs_through_the_adapter(mount, tally):
    with responses.RequestsMock() as mock:
        mock.get("https://a.invalid/", status=502)
        mock.get("https://a.invalid/ok", body="hello")
        session = mount()
        session.get("https://a.invalid/")
        assert session.get("https://a.invalid/ok", stream=True).text == "hello"
    assert tally() == (2, 1)


def test_a_rejection_is_found_inside_stripes_error(mount, breakers, server):
    breakers.control.force_open("stripe")
    client = stripe.StripeClient(
        "not a key",
        base_addresses={"api": server.url},
        http_client=stripe.RequestsClient(session=mount("stripe")),
        max_network_retries=0,
    )
    with pytest.raises(stripe.APIConnectionError) as caught:
        client.v1.balance.retrieve()
    assert find_rejection(caught.value, implicit=False).name == "stripe"


def test_a_huge_retry_after_leaves_the_report_readable(make_registry, server, tmp_path):
    url = f"sqlite:///{tmp_path}/b.db"
    worker = make_registry(url)
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", worker.adapter("a"))
        session.get(f"{server.url}/503", params={"Retry-After": "1790000000000"})
    worker.close()
    assert make_registry(url).control.status("a").failures == 1
