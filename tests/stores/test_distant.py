"""A store that is far away. Connecting to it takes several round trips."""

import json

import pytest

from cb_core import Registry
from cb_core.control_room.cli import main
from tests.support.calls import rejection
from tests.support.proxy import proxy


@pytest.fixture
def distant(redis_server, redis_url, own_tmp):
    with proxy(redis_server.port) as server:
        server.delay = 0.08
        yield redis_url.replace(f":{redis_server.port}/0", f":{server.port}/1")


def test_a_new_containers_first_call_obeys_a_switch(distant, make_registry):
    make_registry(distant, host="operator").control.force_open("payments")
    worker = Registry(distant, host="new")
    try:
        assert "forced it open" in rejection(worker.get("payments")).reason
    finally:
        worker.close()


def test_doctor_counts_the_time_to_connect(distant, capsys, monkeypatch, tmp_path):
    app = f"from cb_core import Registry\nbreakers = Registry({distant!r}, max_store_wait=0.3)"
    (tmp_path / "distant_app.py").write_text(app)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["--app", "distant_app:breakers", "doctor", "--json"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)
    assert "may miss a switch" in finding["problem"]
