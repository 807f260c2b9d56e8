import pytest
from flask import Flask


@pytest.fixture
def make_app(tmp_path):
    apps = []

    def make(**config):
        app = Flask("shop", root_path=str(tmp_path), instance_path=str(tmp_path / f"{len(apps)}"))
        app.config.update({"CIRCUIT_BREAKERS_MAX_STORE_WAIT": 30, **config})
        apps.append(app)
        return app

    yield make
    for app in apps:
        if registry := app.extensions.get("circuit_breakers"):
            registry.close()
