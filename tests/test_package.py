"""The distribution as a user gets it."""

import subprocess
import zipfile

import msgspec
import pytest

from tests.support.projects import ROOT, python, script

USER_CODE = """
from cb_core import Registry

breakers = Registry()

class Shop:
    @breakers.protect("payments")
    def charge(self, cents: int) -> str: ...

    @breakers.protect
    async def refund(self, cents: int) -> str: ...

Shop().charge(5).upper()
Shop().charge("5")
Shop().refund("5").close()
breakers.get("a").call(Shop().charge, "5")
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "hatchling", "build", "--target=wheel", f"--directory={folder}")
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    files = [path for path in ROOT.glob("cb_*/**/*") if path.is_file() and path.suffix != ".pyc"]
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info" not in name}
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}


@pytest.mark.slow
def test_strict_mypy_sees_a_wrong_argument_through_the_installed_wheel(wheel, tmp_path):
    python("-m", "venv", "--without-pip", tmp_path / "env")
    theirs = tmp_path / "env/bin/python"
    python(
        "-m", "pip", "--python", theirs, "install", "--no-index", "--no-deps", wheel, PYTHONPATH=""
    )
    (tmp_path / "shop.py").write_text(USER_CODE.replace("...", 'return ""'))
    options = ["--strict", f"--python-executable={theirs}", "shop.py"]
    found = python("-m", "mypy", *options, cwd=tmp_path, status=1, PYTHONPATH="").stdout
    errors = [line for line in found.splitlines() if "error:" in line]
    assert [(line.split(":")[1], line.split()[-1]) for line in errors] == [
        (number, "[arg-type]") for number in ("14", "15", "16")
    ]

    # That environment has no framework, and the core and its command need none.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "msgspec").symlink_to(msgspec.__path__[0])
    (tmp_path / "b.db").touch()
    command = [tmp_path / "env/bin/breakerboard", "--store=sqlite:///b.db", "force-open", "a"]
    assert "Forced open: a." in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    ("package", "loaded"), [("cb_core", []), ("cb_django", ["django"]), ("cb_flask", ["flask"])]
)
def test_a_package_imports_only_its_own_framework(package, loaded):
    source = f"""
        import sys, {package}, cb_core.control_room.cli
        print(sorted(sys.modules.keys() & {{"django", "flask", "redis", "requests"}}))
    """
    assert script(source).stdout == f"{loaded}\n"


def test_a_program_that_only_protects_calls_does_not_load_what_operators_and_parking_need():
    source = """
        import sys, cb_core
        cb_core.Registry().protect(abs)(1)
        print(*sys.modules)
        assert all(getattr(cb_core, name) and name in dir(cb_core) for name in cb_core.__all__)
    """
    loaded = set(script(source).stdout.split())
    assert "cb_core.calls.call" in loaded
    ours = {f"cb_core.{name}" for name in ("control", "worker.status", "features.parking.parkable")}
    assert not loaded & {*ours, "sqlite3", "hashlib", "asyncio", "cb_core.stores.redis"}
