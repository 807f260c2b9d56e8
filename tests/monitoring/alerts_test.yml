rule_files: [../../docs/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'breakerboard_outages{breaker="down"}', values: 1x300}
      - {series: 'breakerboard_outages{breaker="forced"}', values: 0x300}
      - {series: 'breakerboard_injected_total{breaker="down"}', values: 0x300}
      - {series: 'breakerboard_injected_total{breaker="fine"}', values: 0x300}
      - {series: 'breakerboard_injected_total{breaker="spread"}', values: 0x300}
      - {series: 'breakerboard_injected_total{breaker="rehearsed"}', values: 0+10x300}
      - {series: 'breakerboard_calls_total{breaker="rehearsed",outcome="failure"}', values: 0+10x300}
      - {series: 'breakerboard_objective_ratio{breaker="rehearsed"}', values: 0.9995x300}
      - {series: 'breakerboard_mode{breaker="forced",mode="forced_open"}', values: 1x300}
      - {series: 'breakerboard_calls_total{breaker="down",outcome="success"}', values: 0+990x300}
      - {series: 'breakerboard_calls_total{breaker="down",outcome="failure"}', values: 0+10x300}
      - {series: 'breakerboard_objective_ratio{breaker="down"}', values: 0.9995x300}
      - {series: 'breakerboard_calls_total{breaker="fine",outcome="success"}', values: 0+999x300}
      - {series: 'breakerboard_calls_total{breaker="fine",outcome="failure"}', values: 0+1x300}
      - {series: 'breakerboard_objective_ratio{breaker="fine"}', values: 0.9995x300}
      # Over all three processes 1 call in 300 fails, which is too few to page.
      - {series: 'breakerboard_calls_total{breaker="spread",outcome="success",instance="1"}', values: 0+99x300}
      - {series: 'breakerboard_calls_total{breaker="spread",outcome="failure",instance="1"}', values: 0+1x300}
      - {series: 'breakerboard_calls_total{breaker="spread",outcome="success",instance="2"}', values: 0+100x300}
      - {series: 'breakerboard_calls_total{breaker="spread",outcome="success",instance="3"}', values: 0+100x300}
      - {series: 'breakerboard_objective_ratio{breaker="spread"}', values: 0.9995x300}
      - {series: breakerboard_shedding_rules, values: 1x300}
      - {series: breakerboard_store_up, values: 0x300}
      - {series: 'breakerboard_parked_age_seconds{breaker="mail"}', values: 0+60x300}
      - {series: 'breakerboard_parked_calls{breaker="mail",state="dead"}', values: 1x300}
    alert_rule_test:
      - {eval_time: 5h, alertname: BreakerBacklogOld, exp_alerts: [exp_labels: {breaker: mail, severity: page}]}
      - {eval_time: 5h, alertname: BreakerDeadCalls, exp_alerts: [exp_labels: {breaker: mail, severity: ticket}]}
      - {eval_time: 5h, alertname: BreakerOpen, exp_alerts: [exp_labels: {breaker: down, severity: page}]}
      - {eval_time: 5h, alertname: BreakerLeftForced, exp_alerts: [exp_labels: {breaker: forced, mode: forced_open, severity: ticket}]}
      - {eval_time: 5h, alertname: BreakerBudgetBurning, exp_alerts: [exp_labels: {breaker: down, severity: page}]}
      - {eval_time: 5h, alertname: BreakerSheddingLeftOn, exp_alerts: [exp_labels: {severity: ticket}]}
      - {eval_time: 5h, alertname: BreakerStoreDown, exp_alerts: [exp_labels: {severity: page}]}
