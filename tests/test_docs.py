"""The manual's examples run, and its tables agree with the code."""

import re
import shlex
from contextlib import suppress
from importlib import import_module

import pytest

from cb_core import Policy
from cb_core.circuit import policy
from cb_core.control_room import cli
from tests.support.mail import Mail
from tests.support.projects import ROOT, python, script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": source
    for page in PAGES
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}
# What a reader's project already has. Its lists of settings may be tuples.
PROJECT = """
import os, django.conf, django.core.wsgi, flask
app = flask.Flask("shop", instance_path=os.getcwd())
INSTALLED_APPS, MIDDLEWARE, CIRCUIT_BREAKERS = (), (), {}
os.environ.update(OPENAI_API_KEY="dummy", ANTHROPIC_API_KEY="dummy")
os.environ.update(DATABASE_URL="sqlite:///shop.db", BREAKERS_STORE_URL="sqlite:///breakers.db")
os.environ.update(BREAKERS_ALERT_URL="json://hooks.invalid", BREAKERS_MONITOR_TOKEN="x" * 16)
"""
# The README shows where this comes from, and the other pages take it as given.
BREAKERS = """
import cb_core
breakers = cb_core.Registry()
"""
CHECK = """
django.conf.settings.configure(
    INSTALLED_APPS=["cb_django"], MIDDLEWARE=MIDDLEWARE, CIRCUIT_BREAKERS=CIRCUIT_BREAKERS,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}},
    **({"MAILERS": MAILERS} if "MAILERS" in dir() else {}),
)
django.core.wsgi.get_wsgi_application()
import cb_django.conf
cb_django.conf.read()
if "MAILERS" in dir():
    import cb_django.mail
    assert [cb_django.mail.read_options(m).parks for m in cb_django.mail.protected_mailers()] == [1]
"""


def rows(page, heading):
    """Return the words in backticks in each cell of a section's tables."""
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    lines = [line.split("|")[1:] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall("`(.*?)`", cell) for cell in line] for line in lines]


def slug(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path):
    given = PROJECT if name.startswith("README") else PROJECT + BREAKERS
    assert "Traceback" not in script(given + EXAMPLES[name] + CHECK, cwd=tmp_path).stderr


def test_the_settings_for_production_are_the_same_in_flask():
    django = re.findall(r'^    "([A-Z_]+)":', EXAMPLES["setup-0"], re.M)
    assert len(django) > 5
    assert re.findall(r"CIRCUIT_BREAKERS_(\w+)=", EXAMPLES["setup-1"]) == django


def test_every_policy_field_is_listed_with_its_default():
    listed = {name: default for [name], [default], *_ in rows("policy.md", "Fields")}
    assert listed == {key: policy.show_field(key, getattr(Policy(), key)) for key in policy.FIELDS}


def test_the_public_names_are_those_that_the_modules_export():
    for modules, names, *_ in rows("api.md", "Public names"):
        for module in map(import_module, modules):
            assert all(hasattr(module, name) for name in names), module
            assert sorted(getattr(module, "__all__", names)) == sorted(names), module


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text(errors="replace")
        headings = map(slug, re.findall(r"^#+ (.*)", text, re.M))
        assert anchor in ["", *headings], (path, anchor)


def test_the_example_tests_pass(tmp_path):
    for name in ("testing-0", "testing-1"):
        (tmp_path / f"test_{name[-1]}.py").write_text(EXAMPLES[name])
    (tmp_path / "settings.py").write_text("INSTALLED_APPS = ['cb_django']")
    assert (
        "3 passed" in python("-m", "pytest", "--ds=settings", cwd=tmp_path, PYTHONPATH=".").stdout
    )


@pytest.mark.parametrize("page", ["tutorial.md", "guides/on-call.md", "setup.md"])
def test_the_commands_are_taken_as_written(page, breakers):
    Mail(breakers, name="payments")
    breakers.supervise("payments", start=object, on={})
    text = (ROOT / "docs" / page).read_text().replace("NAME", "payments")
    lines = re.findall(r"(?:`|manage |manage\.py )breakers ([^`\n]+)", text)
    assert len(lines) >= 5
    for line in lines:
        expected = line == "doctor"  # It objects to the test's store, which is in memory.
        assert cli.main(shlex.split(line.removesuffix("--watch")), breakers) == expected, line


def test_every_command_is_in_the_reference(breakers, capsys):
    with suppress(SystemExit):
        cli.main(["--help"], breakers)
    commands = re.findall(r"^    ([a-z-]+)", capsys.readouterr().out, re.M)
    assert len(commands) > 20
    text = (ROOT / "docs/operating.md").read_text()
    assert [name for name in commands if not re.search(f"`{name}[` ]", text)] == []


def test_the_source_files_that_the_manual_names_exist():
    text = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"`([\w/]+/\w+\.py|[\w/]+/)`", (ROOT / "docs/architecture.md").read_text())
    paths += re.findall(r"(?:tests|example_project)/[\w/]+\.py", text)
    assert len(paths) > 30
    assert [
        p for p in paths if not (ROOT / p).exists() and not (ROOT / "cb_core" / p).exists()
    ] == []
