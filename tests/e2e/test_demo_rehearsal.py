"""The manual's rehearsal, on the example project."""

import pytest

from tests.support.projects import script

pytestmark = pytest.mark.slow


@pytest.mark.slow
def test_checkout_handles_an_injected_status(tmp_path):
    source = """
        import django
        django.setup()
        from django.test import RequestFactory
        from cb_core.testing import inject, isolated
        from cb_django import breakers
        from example_project.shop import views

        with isolated(), inject(breakers, "payments", error=503):
            print(views.checkout(RequestFactory().get("/checkout/")).status_code)
    """
    settings = "example_project.shop.settings"
    done = script(source, DJANGO_SETTINGS_MODULE=settings, DEMO_VAR=str(tmp_path))
    assert done.stdout.split() == ["402"]
