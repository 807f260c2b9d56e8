"""Records in the shapes that earlier releases stored are read, and written back in today's."""

import json

import pytest

from cb_core.fleet import policies, settings

SHOP = {"policy": {"window": 30.0}, "at": 5.0, "seen": 6.0}


@pytest.mark.parametrize(
    ("stored", "service"),
    [(SHOP, ""), ({**SHOP, "service": "shop"}, "shop"), ({**SHOP, "services": {"a": SHOP}}, "a")],
)
def test_a_policy_is_written_once_under_its_service(stored, service):
    written = policies.write(policies.read(json.dumps(stored)))
    assert json.loads(written) == {"services": {service: SHOP}}


@pytest.mark.parametrize("listed", [{}, {"changed": {"rest": 0, "mode": 5, "record": 5}}])
def test_a_restored_old_record_merges_with_what_was_changed_since_the_loss(listed):
    restored = {"mode": "forced_open", "edition": 5, **listed}
    known = settings.stamp_change({}, {"tuning": {"window": 30}}, 9)
    both = settings.merge_copies(known, restored)
    assert (both["mode"], both["tuning"]) == ("forced_open", {"window": 30})
    assert "record" not in both["changed"]
