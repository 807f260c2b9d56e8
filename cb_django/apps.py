from django.apps import AppConfig
from django.core.checks import register


class BreakerboardConfig(AppConfig):
    name = "cb_django"
    verbose_name = "Breakerboard"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from cb_django import checks

        register(checks.check_settings, "breakers")
        register(checks.check_deployment, "breakers", deploy=True)
