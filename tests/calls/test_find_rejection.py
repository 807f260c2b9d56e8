"""`find_rejection` finds one only where the error shows that nothing ran."""

import pytest
import tenacity

from cb_core import CircuitOpenError, RejectedError, find_rejection


class PaymentError(Exception):
    pass


def time_out(*_):
    raise TimeoutError


@pytest.fixture
def refused(breakers):
    breakers.control.force_open("refused")
    return breakers.protect("refused")(lambda *_: "paid")


def test_a_backup_that_fails_while_the_rejection_is_handled_has_run(refused):
    with pytest.raises(TimeoutError) as caught:
        try:
            refused()
        except RejectedError:
            time_out()
    assert find_rejection(caught.value) is None
    assert find_rejection(caught.value, implicit=True).name == "refused"


def test_nor_is_it_hidden_by_an_error_raised_from_the_rejection(refused):
    with pytest.raises(PaymentError) as caught:
        try:
            refused()
        except RejectedError as rejection:
            try:
                time_out()
            except TimeoutError:
                raise PaymentError from rejection
    assert find_rejection(caught.value) is None


def test_an_error_that_was_being_handled_before_the_call_does_not_matter(refused):
    with pytest.raises(PaymentError) as caught:
        try:
            raise KeyError("customer")
        except KeyError:
            raise PaymentError from pytest.raises(RejectedError, refused).value
    assert find_rejection(caught.value).name == "refused"


def test_a_fallback_that_fails_has_run(breakers, refused):
    charge = breakers.protect("refused", fallback=time_out)(lambda: "paid")
    assert find_rejection(pytest.raises(TimeoutError, charge).value) is None


def test_a_refused_fallback_does_not_undo_the_failure_that_it_answered(breakers, refused):
    charge = breakers.protect("first", fallback={Exception: refused})(time_out)
    assert find_rejection(pytest.raises(RejectedError, charge).value) is None
    breakers.control.force_open("first")
    assert find_rejection(pytest.raises(RejectedError, charge).value).name == "refused"


def test_every_error_that_it_holds_must_be_a_rejection():
    rejection = CircuitOpenError("a")
    for hold in (lambda *errors: ExceptionGroup("", errors), PaymentError):
        assert find_rejection(hold(rejection, rejection)) is rejection
        assert find_rejection(hold(TimeoutError(), rejection)) is None


def test_tenacity_shows_only_its_last_attempt(breakers):
    charge = breakers.protect("a", failure_threshold=1)(time_out)
    retrying = tenacity.Retrying(stop=tenacity.stop_after_attempt(2), sleep=lambda seconds: None)
    error = pytest.raises(tenacity.RetryError, retrying, charge).value
    assert isinstance(error.__cause__, RejectedError)
    assert find_rejection(error) is None
