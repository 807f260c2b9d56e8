"""The ways to reach Redis or Valkey: sockets, TLS, either client library, and an ACL user."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis
import valkey
import valkey.asyncio

from cb_core import ConfigError, ParkError, Registry, StoreError
from cb_core.stores.redis import RedisStore
from tests.stores.test_redis import works
from tests.support import servers
from tests.support.calls import succeed
from tests.support.mail import Mail
from tests.support.projects import ROOT, script

pytestmark = pytest.mark.slow


@pytest.fixture(params=["redis-server", "valkey-server"])
def server(request):
    with servers.redis_server("--unixsocket", "a socket", name=request.param) as server:
        yield server


@pytest.fixture
def admin(server):
    with redis.Redis.from_url(server.url, decode_responses=True) as client:
        yield client


def parks(make_registry, store):
    mail = Mail(breakers := make_registry(park_store=store))
    mail.park("ann")
    mail.control.replay()
    breakers.close()
    return mail.sent == ["ann"]


@pytest.mark.parametrize(
    "url",
    [
        "unix://{folder}/a%20socket",
        " UNIX://{folder}/a socket?db=3&prefix=shop ",
        "valkey://127.0.0.1:{port}/0",
        "Valkey://127.0.0.1:{port}?prefix=shop",
    ],
)
def test_a_url_works(server, make_registry, url):
    url = url.format(folder=server.folder, port=server.port)
    assert works(make_registry, url)
    assert parks(make_registry, url)


def test_both_spellings_of_a_url_are_one_store_and_two_sockets_are_two():
    assert RedisStore("valkey://host/0").identity == RedisStore("redis://host/0").identity
    assert RedisStore("unix:///a").identity != RedisStore("unix:///b").identity
    assert (
        str(RedisStore("unix://ann:hunter2@/run/redis.sock")) == "the Redis store /run/redis.sock"
    )


@pytest.mark.parametrize("url", ["unix://", "unix://run/redis.sock", "unix://:hunter2@"])
def test_a_socket_needs_its_whole_path(url):
    with pytest.raises(ConfigError, match=r"such as unix:///run/redis\.sock") as caught:
        Registry(url)
    assert "hunter2" not in str(caught.value)


@contextmanager
def with_tls():
    with tempfile.TemporaryDirectory() as folder:
        key, certificate, port = Path(folder, "key"), Path(folder, "crt"), servers.free_port()
        make = (
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        )
        command = [servers.program("openssl"), *make.split(), "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        Path(folder).chmod(0o755)  # The server may run as another user.
        key.chmod(0o644)
        options = ["--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key]
        with servers.redis_server(*options, "--tls-auth-clients", "no"):
            yield f"127.0.0.1:{port}/0", certificate


@pytest.mark.parametrize("scheme", ["rediss", "valkeys"])
@pytest.mark.parametrize("query", ["ssl_ca_certs={}", "ssl_cert_reqs=none", "ssl_cert_reqs=None"])
def test_tls_works(make_registry, scheme, query):
    with with_tls() as (place, certificate):
        assert works(make_registry, f"{scheme}://{place}?{query.format(certificate)}")


@pytest.mark.parametrize("scheme", ["rediss", "valkeys"])
def test_an_unknown_certificate_is_refused(make_registry, scheme):
    with with_tls() as (place, _), pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
        make_registry(f"{scheme}://{place}").control.force_open("a")


def test_a_valkey_client_works_and_stays_open(server, make_registry):
    with valkey.Valkey("127.0.0.1", server.port) as client:
        before = client.client_id()
        assert works(make_registry, client)
        assert parks(make_registry, client)
        assert before in [int(each["id"]) for each in client.client_list()]


def test_an_async_valkey_client_is_refused():
    with pytest.raises(ConfigError, match="not async"):
        Registry(valkey.asyncio.Valkey())


def test_valkey_py_is_enough_without_redis_py(server):
    source = """
        import sys
        sys.modules["redis"] = None
        import valkey
        from cb_core import Registry

        Registry(sys.argv[1]).control.force_open("a")
        print(Registry(valkey.from_url(sys.argv[1])).control.status("a").mode)
    """
    assert script(source, server.url.replace("redis", "valkey")).stdout == "forced_open\n"


def as_user(server, admin, *rules):
    admin.execute_command("ACL", "SETUSER", "shop", "on", ">hunter2", *rules)
    return f"redis://shop:hunter2@127.0.0.1:{server.port}/1"


def documented_rules():
    manual = (ROOT / "docs/stores.md").read_text()
    return re.search(r"^ACL SETUSER \w+ on >\w+ (.*)", manual, re.M)[1].split()


def test_the_manuals_acl_line_allows_all_that_the_store_does(server, admin, make_registry):
    url = as_user(server, admin, *documented_rules())
    assert works(make_registry, url)
    assert parks(make_registry, url)
    store = RedisStore(url)
    store.withdraw("worker", ["a"])
    store.prune(1e11, 1e11, 0)
    store.prune_pages(1e11, ["shelf"])
    store.close()
    # redis-py greets a server with optional CLIENT commands, and does not mind a refusal.
    assert [e["object"] for e in admin.acl_log() if not e["object"].startswith("client")] == []


@pytest.mark.parametrize(
    "lacking", ["-time", "-evalsha", "-script", "-hset", "-select", "resetkeys"]
)
def test_a_missing_permission_says_what_to_grant(server, admin, make_registry, caplog, lacking):
    url = as_user(server, admin, "~{shop}:*", "+@all", lacking) + "?prefix=shop"
    breakers = make_registry(url)
    succeed(breakers.get("a"))
    with pytest.raises(StoreError, match="ACL") as caught:
        breakers.control.force_open("a")
    breakers.close()
    advice = re.search("`(.*)`", str(caught.value))[1]
    assert advice.split() == [rule.replace("breakerboard", "shop") for rule in documented_rules()]
    assert advice in caplog.text
    assert "hunter2" not in f"{caught.value} {caplog.text}"

    as_user(server, admin, *advice.split())
    breakers.control.force_open("a")
    breakers.close()


def test_a_park_without_permission_says_what_to_grant(server, admin, make_registry):
    mail = Mail(make_registry(park_store=as_user(server, admin, "~other:*", "+@all")))
    with pytest.raises(ParkError, match=re.escape("~{breakerboard}:*")):
        mail.park("ann")
