"""A timed call runs on another thread. Old versions of asgiref let it change its caller's state."""

from django.utils import timezone, translation


def test_a_timed_calls_language_and_time_zone_do_not_reach_its_caller(breakers):
    def work():
        inherited = translation.get_language(), timezone.get_current_timezone_name()
        translation.activate("fr")
        timezone.activate("Asia/Tokyo")
        return inherited

    with translation.override("de"), timezone.override("Europe/Berlin"):
        assert breakers.get("a", timeout=60).call(work) == ("de", "Europe/Berlin")
        after = translation.get_language(), timezone.get_current_timezone_name()
    assert after == ("de", "Europe/Berlin")
