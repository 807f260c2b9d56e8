"""What the demo tells its apps. The defaults suit commands run by hand beside `make demo`."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

VAR = Path(os.environ.get("DEMO_VAR") or Path(__file__).parent / "var").absolute()
UPSTREAM_URL = os.environ.get("DEMO_UPSTREAM_URL", "")
SERVICE_URL = os.environ.get("DEMO_SERVICE_URL", "")
SECRET_KEY = os.environ.get("DEMO_SECRET_KEY") or secrets.token_urlsafe()
PASSWORD = os.environ.get("DEMO_PASSWORD") or secrets.token_urlsafe()

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"worker": {"format": "%(asctime)s [%(process)d] %(message)s", "datefmt": "%X"}},
    "handlers": {"terminal": {"class": "logging.StreamHandler", "formatter": "worker"}},
    "loggers": {
        "breakerboard": {"handlers": ["terminal"], "level": "INFO"},
        "django.request": {"handlers": ["terminal"], "level": "ERROR"},
    },
}


def naming_the_worker(app: WSGIApplication) -> WSGIApplication:
    """Add a `Worker` header to every response, to show which process answered."""

    def named(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        def start(status: str, headers: list[tuple[str, str]], *rest: Any) -> Any:
            return start_response(status, [*headers, ("Worker", str(os.getpid()))], *rest)

        return app(environ, start)

    return named
