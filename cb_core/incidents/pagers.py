"""Services that wake someone. Each incident is one alert there, under a key that resolves it."""

from typing import Any

from cb_core.incidents.messages import Message

SCHEMES = ("pagerduty", "opsgenie", "jira", "splunk", "victorops")


def page(service: Any, scheme: str, message: Message) -> bool:
    """Raise the alert through Apprise's plugin, or resolve it if the message is a success."""
    if scheme == "pagerduty":
        service.dedup, service.action = message.key, "map"
    elif scheme in ("splunk", "victorops"):
        service.entity_id, service.action = message.key, "map"
    elif message.level == "success":
        return _close_by_alias(service, scheme, message)
    else:
        service.alias, service.action = message.key, "new"
        # With a request for each responder, Opsgenie would take all but the first for duplicates.
        service.batch_size = service.default_batch_size
    return message.send_through(service)


def _close_by_alias(service: Any, scheme: str, message: Message) -> bool:
    """The plugins for Opsgenie and Jira can only close an alert that the same object opened."""
    import requests
    from apprise.plugins.jira import JIRA_API_LOOKUP
    from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP

    regions = JIRA_API_LOOKUP if scheme == "jira" else OPSGENIE_API_LOOKUP
    url = f"{regions[service.region_name]}/{message.key}/close"
    note = {"source": "Breakerboard", "note": message.body}
    is_accepted, _ = service._fetch(requests.post, url, note, {"identifierType": "alias"})
    return bool(is_accepted)
