import os
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.web import browser_page, running


@pytest.fixture
def page():
    with browser_page() as page:
        yield page


@pytest.fixture
def start_demo(tmp_path):
    """Start what `make demo` starts, and read the addresses and the password that it prints."""
    with ExitStack() as stack:

        def start(*arguments):
            # Demos have one command and folder, so those of other tests would share its scoreboard.
            env = dict.fromkeys(["DEMO_VAR", "TMPDIR"], os.fspath(tmp_path))
            command = [sys.executable, "-m", "example_project.demo", "--port=0", *arguments]
            process = stack.enter_context(
                running(*command, env=env, stdout=subprocess.PIPE, text=True)
            )
            printed = {}
            for line in process.stdout:
                if line.startswith("Ctrl-C"):
                    return SimpleNamespace(process=process, env=env, **printed)
                label, _, text = line.partition(":")
                printed[label.lower()] = text.strip()
            pytest.fail("The demo ended as it started.")

        yield start
