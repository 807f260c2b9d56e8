"""A Flask service that quotes shipping, protected by the requests adapter."""

import logging.config
import os
import secrets

import requests
from flask import Flask, Response, request

from cb_flask import CircuitBreakers
from example_project import environment

logging.config.dictConfig(environment.LOGGING)

app = Flask(__name__, instance_path=str(environment.VAR / "service"))
app.config["CIRCUIT_BREAKERS_SERVICE"] = "shipping"
app.wsgi_app = environment.naming_the_worker(app.wsgi_app)  # type: ignore[method-assign,assignment]
app.secret_key = environment.SECRET_KEY
breakers = CircuitBreakers(app)


def operator(permission: str) -> str | Response:
    """Let the demo's one operator both view and switch."""
    given = request.authorization
    if given and secrets.compare_digest(
        f"{given.password}".encode(), environment.PASSWORD.encode()
    ):
        return given.username or "admin"
    return Response("Log in.", 401, {"WWW-Authenticate": "Basic realm=breakers"})


app.register_blueprint(breakers.dashboard(authorize=operator))

carrier = requests.Session()
carrier.trust_env = False  # No proxy: everything here is on loopback.
carrier.mount("http://", breakers.adapter("carrier", timeout=1, retries=1, max_reset_timeout=10))


@app.get("/")
def quote() -> tuple[dict[str, object], int]:
    # A rejection is left to the extension, which answers 503.
    try:
        response = carrier.get(f"{environment.UPSTREAM_URL}/rates")
    except requests.Timeout:
        return {"error": "The carrier did not answer."}, 504
    if not response.ok:
        return {"error": "The carrier failed."}, 502
    return {"quote": response.json(), "worker": os.getpid()}, 200
