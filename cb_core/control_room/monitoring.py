"""The two views for machines: the status as JSON, and Prometheus's metrics.

Every site reads its token from here, so each view imports what it needs when it is first asked.
"""

from collections.abc import Callable
from hmac import compare_digest

from cb_core.errors import ConfigError, StoreError
from cb_core.operator.exports import File, failed, json_file
from cb_core.registry.base import BaseRegistry

SHORTEST_TOKEN = 16


def read_token(given: object) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str) or len(given.strip()) < SHORTEST_TOKEN:
        raise ConfigError(
            f"Invalid MONITOR_TOKEN: give text of {SHORTEST_TOKEN} characters or more."
        )
    return given.strip()


def serve(
    view: Callable[[BaseRegistry], File],
    breakers: BaseRegistry,
    token: str | None,
    authorization: str,
    may_view: Callable[[], bool],
) -> File:
    """Answer a request that bears the token, or comes from someone who may see the pages."""
    scheme, _, offered = authorization.strip().partition(" ")
    is_bearer = scheme.lower() == "bearer"
    has_token = token and is_bearer and compare_digest(offered.strip().encode(), token.encode())
    if has_token or may_view():
        return view(breakers)
    return File("Forbidden. Log in, or send MONITOR_TOKEN as a bearer token.\n", "text/plain", 403)


def status(breakers: BaseRegistry) -> File:
    from cb_core.features.shedding.operations import known_rules
    from cb_core.operator.context import Operator

    operator = Operator.of(breakers, may_see_texts=lambda: False)
    try:
        statuses = operator.statuses()
    except StoreError as error:
        return failed(error, 503)
    is_stale, rules = any(each.stale for each in statuses), known_rules(operator.worker)
    return json_file({"stale": is_stale, "breakers": statuses, "rules": rules})


def metrics(breakers: BaseRegistry) -> File:
    try:
        from prometheus_client import generate_latest

        from cb_core.prometheus import FleetCollector
    except ModuleNotFoundError:
        return File("Install breakerboard with its prometheus extra.\n", "text/plain", 501)
    content = generate_latest(FleetCollector(breakers))
    return File(content, "text/plain; version=0.0.4; charset=utf-8")


VIEWS = {"status": ("status.json", status), "metrics": ("metrics", metrics)}
