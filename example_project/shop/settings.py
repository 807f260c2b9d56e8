"""The shop's settings. They suit a demo on loopback, and nothing else."""

import os

from example_project import environment

INSTALLED_APPS = [
    *([] if os.environ.get("DEMO_STOCK_ADMIN") else ["admin_interface", "colorfield"]),
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "cb_django",
    "example_project.shop",
]

MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "cb_django.middleware.CircuitBreakerMiddleware",
]

# Optional. The short cool-down keeps a visitor from waiting a minute for a recovery.
CIRCUIT_BREAKERS = {
    "SERVICE": "shop",
    "DEFAULTS": {"max_reset_timeout": "10s"},
    "OUTGOING": {"127.0.0.1/reviews": "reviews", "localhost": {"shadow": True}},
    "ALLOW_INJECTION": True,
    "ROUTES": {"checkout": {"breaker": "checkout page", "priority": "critical"}},
}

DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": environment.VAR / "shop.db"}
}

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

SECRET_KEY = environment.SECRET_KEY
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "example_project.shop.urls"
STATIC_URL = "/static/"
TIME_ZONE = "UTC"
X_FRAME_OPTIONS = "SAMEORIGIN"
LOGGING = environment.LOGGING
