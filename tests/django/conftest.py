import pytest
from django.contrib.auth.models import Permission
from django.test import Client

import cb_django
import tests.django.urls  # noqa: F401  (It declares "payments".)


@pytest.fixture(autouse=True)
def breakers(settings):
    """Give the project's breakers, on a new store."""
    settings.CIRCUIT_BREAKERS = {}
    return cb_django.breakers


@pytest.fixture
def staff(django_user_model):
    def log_in(*permissions):
        user = django_user_model.objects.create_user("-".join(["u", *permissions]), is_staff=True)
        codes = [f"{permission}_circuitbreaker" for permission in permissions]
        user.user_permissions.set(Permission.objects.filter(codename__in=codes))
        client = Client()
        client.force_login(user)
        return client

    return log_in
