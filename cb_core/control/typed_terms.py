"""Read a rule's breakers and services as the operator meant them."""

from collections.abc import Mapping
from typing import Any

from cb_core.config.host_names import refuse_url
from cb_core.control.statuses import Statuses


def as_meant(terms: Mapping[str, Any], control: Statuses) -> dict[str, Any]:
    """Take "all" for `*`, and refuse a URL, unless something really has that name."""
    meant = dict(terms)
    for term in terms.keys() & {"breakers", "services"}:
        odd = {name for name in terms[term] if name == "all" or "://" in name}
        unknown = odd - _known(term, control) if odd else odd
        for name in unknown:
            refuse_url(name)
        if "all" in unknown:
            meant[term] = ("*",)
    return meant


def _known(term: str, control: Statuses) -> set[str]:
    statuses = control.statuses()
    if term == "breakers":
        return {status.name for status in statuses}
    return {worker.service.casefold() for status in statuses for worker in status.workers}
