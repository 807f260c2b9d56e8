"""Pin the private names of Django and asgiref that cb_django.internals uses."""

import threading
from contextvars import copy_context

from django.dispatch import Signal
from django.utils import translation

from cb_django import internals
from tests.support.projects import script


def test_live_receivers_are_the_senders_sync_and_async_ones():
    def blocking(**kwargs): ...

    async def asynchronous(**kwargs): ...

    signal = Signal()
    signal.connect(asynchronous)
    signal.connect(blocking, sender=int)
    assert internals.live_receivers(signal, int) == [blocking, asynchronous]
    assert internals.live_receivers(signal, str) == [asynchronous]


def test_a_thread_that_adopts_a_context_sees_its_language():
    seen = []

    def work():
        internals.adopt_context()
        seen.append(translation.get_language())

    with translation.override("de"):
        thread = threading.Thread(target=copy_context().run, args=[work])
    thread.start()
    thread.join()
    assert seen == ["de"]


def test_djangos_test_environment_is_detected_until_its_teardown():
    done = script(
        """
        import django.conf
        django.conf.settings.configure()
        from django.test.utils import setup_test_environment, teardown_test_environment
        from cb_django.internals import under_test

        for step in (int, setup_test_environment, teardown_test_environment):
            step()
            print(under_test())
        """
    )
    assert done.stdout.split() == ["False", "True", "False"]
