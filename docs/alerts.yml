# Example alerts. They suit the metrics view, scraped as one target, and BreakerCollector in every
# process alike.
groups:
  - name: breakerboard
    rules:
      - alert: BreakerOpen
        expr: max by (breaker) (breakerboard_outages) > 0
        for: 2m
        labels: {severity: page}
      - alert: BreakerLeftForced
        expr: max by (breaker, mode) (breakerboard_mode{mode=~"forced_.*"}) > 0
        for: 4h
        labels: {severity: ticket}
      # At this pace, an hour spends 2% of 30 days' error budget.
      - alert: BreakerBudgetBurning
        expr: >
          (sum by (breaker) (rate(breakerboard_calls_total{outcome!="success"}[1h]))
            - sum by (breaker) (rate(breakerboard_injected_total[1h])))
            / sum by (breaker) (rate(breakerboard_calls_total[1h]))
            > 14.4 * (1 - max by (breaker) (breakerboard_objective_ratio))
        for: 5m
        labels: {severity: page}
      - alert: BreakerSheddingLeftOn
        expr: max(breakerboard_shedding_rules) > 0
        for: 4h
        labels: {severity: ticket}
      - alert: BreakerStoreDown
        expr: min(breakerboard_store_up) == 0
        for: 2m
        labels: {severity: page}
      - alert: BreakerBacklogOld
        expr: max by (breaker) (breakerboard_parked_age_seconds) > 3600
        labels: {severity: page}
      - alert: BreakerDeadCalls
        expr: max by (breaker) (breakerboard_parked_calls{state="dead"}) > 0
        labels: {severity: ticket}
