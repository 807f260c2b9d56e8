from django.apps import AppConfig
from django.core.checks import Tags, register
from django.db import connections
from django.db.backends.signals import connection_created

from cb_core.incoming.routes import operator_page_finders


class BreakerboardConfig(AppConfig):
    name = "cb_django"
    verbose_name = "Breakerboard"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from cb_django import backends, breakers, checks, db, internals, mail, outgoing, routes
        from cb_django.store import sqlite_retry

        db.check_setup()
        operator_page_finders.add(routes.operator_paths)
        connection_created.connect(sqlite_retry.install)
        for connection in connections.all(initialized_only=True):
            sqlite_retry.install(connection)
        register(checks.check_settings, "breakers")
        register(checks.check_backends, "breakers")
        register(checks.check_charsets, "breakers", Tags.database)
        register(checks.check_deployment, "breakers", deploy=True)
        outgoing.apply(breakers)
        mail.declare_for_replays()
        backends.install()
        if internals.under_test():
            internals.isolate_tests()
