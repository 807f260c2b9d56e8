import pytest

from tests.support.mail import Mail


@pytest.fixture
def mail(breakers):
    return Mail(breakers)
