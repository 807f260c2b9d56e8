"""What the demo tells its apps. The defaults suit commands run by hand beside `make demo`."""

import os
from pathlib import Path

VAR = Path(os.environ.get("DEMO_VAR") or Path(__file__).parent / "var").absolute()
UPSTREAM_URL = os.environ.get("DEMO_UPSTREAM_URL", "")
SERVICE_URL = os.environ.get("DEMO_SERVICE_URL", "")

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
