"""The boto3 recipe, with dummy credentials and an endpoint on loopback."""

import os
import socket

import pytest
from boto3.exceptions import S3UploadFailedError
from botocore import exceptions as aws
from botocore.config import Config

from cb_core import CircuitOpenError
from tests.recipes.pages import recipe


@pytest.fixture
def shop(load, upstream, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": upstream.url,
        "AWS_CONFIG_FILE": tmp_path / "none",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "none",
        "BOTO_CONFIG": tmp_path / "none",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    module = load(recipe("integrations.md", "boto3"))
    assert module.s3.cache_info().currsize == 0  # The block alone makes no client.
    yield module
    module.s3().close()


def refuse(upstream, status, code):
    upstream.answer(status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>")


def failures(breakers, name="s3"):
    return breakers.control.status(name).failures


def test_a_download(shop, upstream):
    upstream.answer(200, "hello")
    assert shop.download("bucket", "key") == b"hello"


@pytest.mark.parametrize(
    ("status", "code", "counted"),
    [
        (500, "InternalError", 1),
        (503, "SlowDown", 1),
        (408, "RequestTimeout", 1),
        (404, "NoSuchKey", 0),
        (403, "AccessDenied", 0),
        (400, "ThrottlingException", 0),
        (429, "TooManyRequestsException", 0),
    ],
)
def test_a_client_error_goes_by_its_status(shop, upstream, breakers, status, code, counted):
    refuse(upstream, status, code)
    with pytest.raises(aws.ClientError, match=code):
        shop.download("bucket", "key")
    assert failures(breakers) == counted


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (["drop"], aws.ConnectionClosedError),
        (["hang"], aws.ReadTimeoutError),
        ([200, "hel", 2], (aws.ResponseStreamingError, aws.IncompleteReadError)),
    ],
)
def test_a_broken_answer_counts(shop, upstream, breakers, answer, error):
    if answer == ["hang"]:
        shop.CONFIG = shop.CONFIG.merge(Config(read_timeout=0.05))
    upstream.answer(*answer)
    with pytest.raises(error):
        shop.download("bucket", "key")
    assert failures(breakers) == 1


def test_no_connection_counts(shop, breakers, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(aws.EndpointConnectionError):
            shop.download("bucket", "key")
    assert failures(breakers) == 1


def test_the_callers_mistakes_count_only_without_failures(shop, upstream, breakers, tmp_path):
    def no_credentials():
        raise aws.NoCredentialsError  # Made by hand, so that boto3 never goes looking for any.

    refuse(upstream, 403, "AccessDenied")
    (file := tmp_path / "file").write_text("hello")
    for error, mistake in {
        aws.ParamValidationError: lambda: shop.s3().get_object(Bucket="bucket", Key=None),
        aws.NoCredentialsError: no_credentials,
        S3UploadFailedError: lambda: shop.s3().upload_file(str(file), "bucket", "key"),
    }.items():
        for breaker in breakers.get("s3", failures=shop.OUTAGES), breakers.get("bare"):
            with pytest.raises(error):
                breaker.call(mistake)
    assert (failures(breakers), failures(breakers, "bare")) == (0, 3)


def test_boto3s_attempts_are_one_call(shop, upstream):
    refuse(upstream, 500, "InternalError")
    for _ in range(5):
        with pytest.raises(aws.ClientError):
            shop.download("bucket", "key")
    with pytest.raises(CircuitOpenError):
        shop.download("bucket", "key")
    assert upstream.hits == 5 * 2


def test_the_two_kinds_of_retry_multiply(shop, upstream, breakers):
    refuse(upstream, 500, "InternalError")
    with pytest.raises(aws.ClientError):
        breakers.get("s3", retries=2).call(shop.s3().get_object, Bucket="bucket", Key="key")
    assert upstream.hits == 3 * 2


def test_the_timeouts_replace_boto3s_minute(shop):
    configs = Config(), shop.s3().meta.config
    assert [(each.connect_timeout, each.read_timeout) for each in configs] == [(60, 60), (2, 10)]
