"""The code of an earlier release, from the repository's history."""

import subprocess

import pytest

from tests.support.projects import ROOT
from tests.support.servers import program

FIRST_RELEASE = "20ccffb"
_PACKAGES = ["cb_core", "cb_django", "cb_flask", "cb_pytest"]


def unpack(folder, commit=FIRST_RELEASE):
    """Put the release's packages in `folder`, for a process to have as its PYTHONPATH."""
    git = [program("git"), "-C", ROOT]
    found = subprocess.run([*git, "cat-file", "-e", f"{commit}^{{commit}}"], capture_output=True)
    if found.returncode:
        pytest.skip(f"commit {commit} is not in this checkout's history")
    archive = subprocess.check_output([*git, "archive", commit, *_PACKAGES])
    subprocess.run([program("tar"), "-x", "-C", folder], input=archive, check=True)
    return folder
