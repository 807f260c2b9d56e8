"""A site with one page that calls the dependency, and one that does not."""

import os
import time
from collections.abc import Iterable
from contextlib import closing
from http.client import HTTPConnection
from wsgiref.types import StartResponse, WSGIEnvironment

from cb_core import Registry, RejectedError

breakers = Registry(os.environ["STORE"])


@breakers.protect("dependency", adaptive=os.environ["ADAPTIVE"])
def call() -> None:
    port, timeout = int(os.environ["PORT"]), float(os.environ["TIMEOUT"])
    with closing(HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        connection.request("GET", "/")
        connection.getresponse().read()


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    status = "200 OK"
    try:
        call() if environ["PATH_INFO"] == "/calls" else time.sleep(0.01)
    except (OSError, RejectedError):
        status = "503 Service Unavailable"
    start_response(status, [("Content-Length", "0")])
    return []
