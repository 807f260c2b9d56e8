"""The policy's fields as keyword arguments. Only type checkers import this.

Any value may be text, as it is when it comes from the environment. Text and ranges are checked when
the program runs.
"""

from collections.abc import Iterable
from datetime import timedelta
from typing import TypedDict

Count = int | str
Number = float | str
Duration = float | timedelta | str
Flag = bool | str
Statuses = int | str | Iterable["Statuses"]


class PolicyFields(TypedDict, total=False):
    """One key for each of `policy.FIELDS`. Those that can be turned off take `None`."""

    failure_threshold: Count | None
    failure_rate: Number | None
    minimum_calls: Count
    window: Duration
    failure_budget: Count | None
    slow_call: Duration | None
    slow_call_rate: Number | None
    failure_statuses: Statuses | None
    hung_after: Duration | None
    reset_timeout: Duration
    backoff: Number | None
    max_reset_timeout: Duration
    jitter: Number | None
    half_open_max_calls: Count
    success_threshold: Count
    probe_timeout: Duration
    ramp_up: Duration | None
    shared: Flag
    timeout: Duration | None
    max_concurrent: Count | None
    max_wait: Duration | None
    bulkhead: str
    retries: Count | None
    retry_delay: Duration | None
    retry_budget: Number | None
    objective: Number
    deadline: Duration | None
    shadow: Flag
    adaptive: Flag
    alert: Flag
    worker_share: Number | None
    rate_limit: str | None
