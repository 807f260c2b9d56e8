from django.apps import AppConfig
from django.conf import settings
from django.core.checks import Tags, register
from django.core.signals import setting_changed

from cb_core.features.shedding.rules import shed_only_by_name
from cb_core.incoming.middleware import operator_paths
from cb_django import cache, checks, conf, db, internals, mail, middleware, registry, runs
from cb_django.store import retry_sqlite_clashes


class BreakerboardConfig(AppConfig):
    name = "cb_django"
    verbose_name = "Breakerboard"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        db.check_setup()
        operator_paths.append(middleware.is_operator_path)
        retry_sqlite_clashes(registry.breakers._worker)
        register(checks.check_settings, "breakers")
        register(checks.check_charsets, "breakers", Tags.database)
        register(checks.check_deployment, "breakers", deploy=True)
        registry.apply_outgoing()
        middleware.spare_operators_pages()
        runs.watch()
        mail.declare_for_replays()
        _spare_backends()
        setting_changed.connect(_spare_backends)
        if internals.under_test():
            internals.isolate_tests()


def _spare_backends(setting: str = conf.SETTING, **kwargs: object) -> None:
    """Keep a rule for every breaker from shedding the project's cache, mail and replicas.

    Shedding a cache or a replica moves its load to the primary database, and shedding mail loses
    the reports of the very overload.
    """
    if setting in (conf.SETTING, "CACHES", "DATABASES", "EMAIL_BACKEND", "MAILERS"):
        replicas = [f"db/{alias.casefold()}" for alias in settings.DATABASES if alias != "default"]
        hosts = [f"{name}/*" for name in mail.breaker_names()]
        backends = {*replicas, *cache.breaker_names(), *mail.breaker_names(), *hosts}
        shed_only_by_name["Django"] = backends
