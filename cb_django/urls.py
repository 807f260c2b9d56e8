"""`status.json` and `metrics`. They are closed until `MONITOR_TOKEN` or a permission opens them."""

from django.urls import path

from cb_core.operator.dashboard import monitoring
from cb_django.views import monitor

app_name = "breakerboard"
urlpatterns = [
    path(route, monitor(answer), name=name) for name, (route, answer) in monitoring.VIEWS.items()
]
