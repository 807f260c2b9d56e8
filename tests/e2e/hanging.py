"""A Flask app whose one dependency never answers."""

import os
import socket

from flask import Flask

from cb_flask import CircuitBreakers

app = Flask(__name__, instance_path=os.environ["INSTANCE"])
app.config.from_prefixed_env()
breakers = CircuitBreakers(app)


@app.get("/report")
@breakers.protect("reports")
def report():
    with socket.create_connection(("127.0.0.1", int(os.environ["DEPENDENCY"]))) as dependency:
        return dependency.recv(10)


@app.get("/about")
def about():
    return "about"
