"""What operators see and change: the operations, the command line, the dashboard and metrics.

`wording`, `exports`, `context`, `journal`, `switches`, `invocation` and `request` know no feature,
and features build on them. `cli`, `dashboard`, `metrics` and `monitoring` join the features.
"""
