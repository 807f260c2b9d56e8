"""Eight workers share one quota, on the fake clock. `make quota` does the same with real ones."""

import pytest

from tests.quotas.fleet import SKEWED, Fleet


def skewed(per_second):
    return [per_second * share for share in SKEWED]


@pytest.mark.parametrize(("limit", "seconds"), [(5, 100), (50, 10), (500, 4)])
def test_twice_the_limit_fills_it_and_never_passes_it(limit, seconds):
    fleet = Fleet(f"{limit}/s")
    assert fleet.run(3, skewed(2 * limit)).busiest(1) <= limit
    assert fleet.run(seconds, skewed(2 * limit)).busiest(1) <= limit
    assert len(fleet.sent) >= 0.9 * limit * seconds
    assert fleet.served[0, "normal"] > len(fleet.sent) / 2 and len(fleet.served) == 8


def test_calls_well_within_it_are_not_refused_and_rarely_visit_the_store():
    fleet = Fleet("500/s", workers=4).run(3, [75] * 4)
    fleet.store.trips = 0
    assert fleet.run(5, [75] * 4).served == fleet.asked
    assert fleet.store.trips < len(fleet.sent) / 10


def test_critical_calls_go_first_and_low_ones_last():
    rates = {(0, "critical"): 30, (0, "normal"): 50, (1, "normal"): 50, (2, "low"): 100}
    fleet = Fleet("100/s", workers=3).run(3, rates).run(8, rates)
    critical, normal, _, low = (fleet.served[key] / fleet.asked[key] for key in rates)
    assert critical > 0.95 and normal > 0.4 and low < 0.05
    assert fleet.busiest(1) <= 100


def test_without_the_store_each_keeps_to_its_last_share():
    fleet = Fleet("100/s", workers=2).run(12, [150, 50])
    fleet.store.is_down = True
    fleet.run(2, [150, 50]).run(10, [150, 400])
    assert [fleet.served[n, "normal"] / 10 for n in (0, 1)] == pytest.approx([75, 25], rel=0.2)
    assert fleet.busiest(1) <= 110
    fleet.store.is_down = False
    assert fleet.run(3, [150, 400]).run(3, [150, 400]).served[1, "normal"] > 150
    assert fleet.busiest(1) <= 100


def test_a_damaged_ledger_is_begun_again():
    fleet = Fleet("10/m", workers=2).run(1, [3, 3])
    [page] = fleet.store.pages(["quotas"])
    fleet.store.write_pages([page._replace(data='{"uses": [["a"]]}')])
    assert 0 < len(fleet.run(10, [3, 3]).sent) <= 10
