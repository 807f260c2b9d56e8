"""Install into empty environments, each way and with each extra, and do the main job there."""

import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest

from tests.recipes.pages import recipe
from tests.stores.conftest import empty_url
from tests.support import http
from tests.support.projects import ROOT, environment, python
from tests.support.servers import program
from tests.support.smtp import Smtp

pytestmark = pytest.mark.slow

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
OPTIONAL = {"admin_interface", "django", "flask", "prometheus_client", "redis", "requests"}

# What running the tests, the linters and the demo leaves in a checkout.
LEFTOVERS = [
    ".coverage",
    ".hypothesis/constants/0",
    ".mypy_cache/cache.db",
    ".pytest_cache/README.md",
    ".ruff_cache/0",
    ".venv/pyvenv.cfg",
    "build/lib/cb_core/__init__.py",
    "cb_core/__pycache__/call.pyc",
    "dist/old.whl",
    "example_project/var/shop.sqlite3",
]
JUNK = r"\.(pyc|db|sqlite3|log|orig|rej|swp|whl|gz|env)$|~$|(^|/)(\.git|\.DS_Store|instance)(/|$)"

SITE_SETTINGS = """
INSTALLED_APPS += ["cb_django"]
MIDDLEWARE += ["cb_django.middleware.CircuitBreakerMiddleware"]
ALLOWED_HOSTS = ["testserver"]
"""
THEME_SETTINGS = 'INSTALLED_APPS[:0] = ["admin_interface", "colorfield"]\n'
SITE_URLS = """
from django.http import HttpResponse
from cb_django import breakers

@breakers.protect("payments")
def charge():
    return "paid"

urlpatterns += [path("pay/", lambda request: HttpResponse(charge()))]
"""
SITE_VISIT = """
import re
from django.contrib.auth.models import User
from django.test import Client

client = Client()
client.force_login(User.objects.create_superuser("ann"))
print(client.get("/pay/").text)
url = "/admin/cb_django/circuitbreaker/payments/change/"
page = client.get(url)
print(page.status_code, "admin-interface" in page.text)
sheet = re.search(r'href="([^"]*room[^"]*css[^"]*)"', page.text)[1]
served = client.get(sheet)
print(served.status_code, served["Content-Type"].split(";")[0], b".bb-" in served.getvalue())
client.post(url, {"action": "force_open"})
print(client.get("/pay/").status_code)
"""

FLASK_APP = """
import re
from flask import Flask
from cb_flask import CircuitBreakers

app = Flask(__name__)
app.secret_key = "for tests only"
breakers = CircuitBreakers(app)
app.register_blueprint(breakers.dashboard(authorize=lambda permission: "ann"))
charge = breakers.protect("payments")(lambda: "paid")
app.add_url_rule("/pay", "pay", lambda: charge())

if __name__ == "__main__":
    client = app.test_client()
    page = client.get("/breakers/").text
    sheet = client.get(re.search(r'href="([^"]*room[^"]*css[^"]*)"', page)[1])
    print(client.get("/pay").status_code, "payments" in page, sheet.status_code, sheet.mimetype)
"""
CALL = """
import sys
from cb_core import CircuitOpenError, Registry

try:
    print(Registry(sys.argv[1], max_store_wait=30).get("payments").call(str, "paid"))
except CircuitOpenError:
    print("refused")
"""
SCRAPE = """
from prometheus_client import REGISTRY, generate_latest
from cb_core import Registry
from cb_core.prometheus import BreakerCollector

breakers = Registry()
REGISTRY.register(BreakerCollector(breakers))
breakers.get("payments").call(str)
print(generate_latest().decode())
"""
FETCH = """
import sys, requests
from cb_core import Registry

session = requests.Session()
session.trust_env = False
session.mount("http://", Registry().adapter(failure_threshold=1))
print(session.get(sys.argv[1] + "/200").text, session.get(sys.argv[1] + "/500").status_code)
try:
    session.get(sys.argv[1] + "/200")
except requests.RequestException as error:
    print(type(error).__name__)
"""


def run(*command, cwd):
    """Run a program that knows nothing of this checkout, or of a repository around the tests."""
    env = {k: v for k, v in environment().items() if not k.startswith(("PYTHON", "PYTEST", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def git(*arguments, cwd):
    return run(program("git"), *arguments, cwd=cwd)


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    if (ROOT / ".git").exists():
        listed = git("ls-files", "-z", cwd=ROOT)
    else:  # An export: all that git would track.
        git("init", cwd=(empty := tmp_path_factory.mktemp("empty")))
        listed = git(f"--work-tree={ROOT}", "ls-files", "-zo", "--exclude-standard", cwd=empty)
    return {name for name in listed.split("\0") if (ROOT / name).is_file()}


@pytest.fixture(scope="module")
def sources(tracked, tmp_path_factory):
    """Give what pip can install from, all made from a used checkout of the tracked files."""
    checkout, dist = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("dist")
    for name in [*tracked, *LEFTOVERS]:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
    for name in tracked:
        shutil.copy(ROOT / name, checkout / name)
    author = ["-c", "user.name=Ann", "-c", "user.email=ann@example.com"]
    git("init", cwd=checkout)
    git("add", "--force", ".", cwd=checkout)
    git(*author, "commit", "--no-gpg-sign", "--no-verify", "--message=Release", cwd=checkout)
    for name in LEFTOVERS:
        (checkout / name).write_text("left over")
    python("-m", "hatchling", "build", f"--directory={dist}", cwd=checkout)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": checkout}


@pytest.fixture
def install(sources, tmp_path):
    """Give a function that installs, and returns one that runs the environment's programs."""

    def install(extra, *, brings, source="wheel"):
        python("-m", "venv", "--without-pip", tmp_path / "env")
        programs = tmp_path / "env/bin"
        url = ("git+" if source == "git" else "") + sources[source].as_uri()
        wanted = f"breakerboard[{extra}] @ {url}" if extra else f"breakerboard @ {url}"
        pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
        run(*pip, "install", "--no-compile", wanted, cwd=tmp_path)

        def there(name, *arguments):
            return run(programs / name, *arguments, cwd=tmp_path)

        core = there("python", "-c", "import cb_core; print(cb_core.__path__[0])").strip()
        assert Path(core).is_relative_to(tmp_path)
        assert {path.name for path in Path(core).parent.iterdir()} & OPTIONAL == brings
        return there

    return install


def test_the_sdist_holds_the_tracked_files_and_no_junk(sources, tracked):
    with tarfile.open(sources["sdist"]) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert packed == {*tracked, "PKG-INFO"}
    assert [name for name in packed if re.search(JUNK, name)] == []


def test_every_extra_has_a_test_here():
    frameworks, clients = {"admin-theme", "django", "flask"}, {"aiohttp", "httpx", "requests"}
    assert set(EXTRAS) == {*frameworks, *clients, "notify", "otel", "prometheus", "redis", "sql"}


@pytest.mark.parametrize(
    ("source", "extra"),
    [("wheel", "django"), ("sdist", "django"), ("git", "django"), ("wheel", "admin-theme")],
)
def test_a_new_django_site_protects_a_call_and_its_admin_switches_it(
    install, tmp_path, source, extra
):
    themed = extra == "admin-theme"
    brings = {"django", "admin_interface"} if themed else {"django"}
    there = install(extra, brings=brings, source=source)
    there("django-admin", "startproject", "shop", ".")
    added = {"settings": SITE_SETTINGS + (THEME_SETTINGS if themed else ""), "urls": SITE_URLS}
    for module, lines in added.items():
        with (tmp_path / f"shop/{module}.py").open("a") as file:
            file.write(lines)
    assert "Applying cb_django.0000_squashed_0006... OK" in there("python", "manage.py", "migrate")
    seen = there("python", "manage.py", "shell", "--verbosity=0", "--command", SITE_VISIT)
    assert seen.splitlines() == ["paid", f"200 {themed}", "200 text/css True", "503"]
    assert '"forced_open"' in there("python", "manage.py", "breakers", "show", "payments", "--json")


def test_the_flask_extra_works_alone(install, tmp_path):
    there = install("flask", brings={"flask"})
    (tmp_path / "app.py").write_text(FLASK_APP)
    assert there("python", "app.py") == "200 True 200 text/css\n"
    there("flask", "breakers", "force-open", "payments")
    assert there("python", "app.py") == "503 True 200 text/css\n"


@pytest.mark.parametrize("extra", [None, "redis"])
def test_the_command_switches_a_plain_program(install, request, extra):
    there = install(extra, brings={extra} if extra else set())
    store = request.getfixturevalue("redis_url") if extra else "sqlite:///breakers.db"
    assert there("python", "-c", CALL, store) == "paid\n"
    there("breakerboard", "--store", store, "force-open", "payments")
    assert there("python", "-c", CALL, store) == "refused\n"


def test_the_sql_extra_is_enough_for_either_url(install, request):
    there = install("sql", brings=set())
    for store in (empty_url(request, "postgresql"), empty_url(request, "mariadb")):
        assert there("python", "-c", CALL, store) == "paid\n"
        there("breakerboard", "--store", store, "force-open", "payments")
        assert there("python", "-c", CALL, store) == "refused\n"


GUIDES_PAGE = """
import smtplib

@app.get("/mail")
def mail():
    with smtplib.SMTP("127.0.0.1", int(os.environ["MAIL_PORT"]), "localhost") as client:
        return client.sendmail("shop@example.invalid", "ann@example.invalid", "Hello")

if __name__ == "__main__":
    print(app.test_client().get("/mail").status_code)
"""


def test_the_guide_for_flask_in_containers_works_as_written(
    install, request, tmp_path, monkeypatch
):
    there, smtp = install("flask,sql", brings={"flask"}), Smtp()
    monkeypatch.setenv("DATABASE_URL", empty_url(request, "postgresql"))
    monkeypatch.setenv("MAIL_PORT", str(smtp.port))
    (tmp_path / "app.py").write_text(recipe("integrations.md", "Flask in containers") + GUIDES_PAGE)
    smtp.start()
    request.addfinalizer(smtp.stop)
    assert there("python", "app.py") == "200\n"
    guide = (ROOT / "docs/guides/integrations.md").read_text()
    doctor, listed, _ = (there(*shlex.split(line)) for line in re.findall("^flask .*", guide, re.M))
    assert doctor.startswith("No problems found.") and f"smtp://127.0.0.1:{smtp.port}" in listed
    assert there("python", "app.py") == "503\n" and len(smtp.received) == 1


def test_the_prometheus_extra_works_alone(install):
    scraped = install("prometheus", brings={"prometheus_client"})("python", "-c", SCRAPE)
    assert 'breakerboard_calls_total{breaker="payments",outcome="success"} 1.0' in scraped


def test_the_notify_extra_works_alone(install):
    there = install("notify", brings={"requests"})
    source = (
        "import sys, cb_core.control_room.cli; breakers = cb_core.Registry(notify=[sys.argv[1]]);"
        "sys.exit(cb_core.control_room.cli.main(['test-notification'], breakers))"
    )
    with http.serve() as server:
        assert "sent." in there("python", "-c", source, server.url.replace("http", "json", 1))


def test_the_otel_extra_works_alone_and_without_an_sdk(install):
    source = (
        "import cb_core.otel; cb_core.otel.instrument(breakers := cb_core.Registry());"
        "print(breakers.get('payments').call(str, 'paid'))"
    )
    assert install("otel", brings=set())("python", "-c", source) == "paid\n"


@pytest.mark.parametrize(
    ("extra", "call"),
    [("httpx", "wrap(httpx.Client(), 'payments')"), ("aiohttp", "aiohttp_middleware('payments')")],
)
def test_a_clients_extra_works_alone(install, extra, call):
    source = (
        f"import {extra}, cb_core; (breakers := cb_core.Registry()).{call};"
        "print(breakers.control.status('payments').state)"
    )
    assert install(extra, brings=set())("python", "-c", source) == "closed\n"


def test_the_requests_extra_works_alone(install):
    there = install("requests", brings={"requests"})
    with http.serve() as server:
        assert there("python", "-c", FETCH, server.url) == "hello 500\nRequestRejectedError\n"
