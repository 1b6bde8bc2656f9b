# Unit tests of the chart's alerts, for promtool. Each alert is quiet at first, and then fires.
rule_files: [../deploy/helm/refgate/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'refgate_oldest_hold_seconds{pod="a"}', values: 0+0x10 0+60x20}
      - {series: 'refgate_unconfirmed_pods{pod="a"}', values: 0+0x20 2+0x10}
      - {series: 'refgate_unchecked_pods_total{pod="a"}', values: 0+0x20 1+0x10}
      - {series: 'refgate_coverage_reduced{pod="a"}', values: 0 1 1 0+0x15 1+0x12}
      - {series: 'refgate_certificate_expiry_timestamp_seconds{pod="a"}', values: 605400+0x30}
      - {series: 'refgate_certificate_expiry_timestamp_seconds{pod="starting"}', values: 0+0x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 16m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 28m
        exp_samples:
          - {labels: '{alertname="RefgateHeldTooLong"}', value: 1}
          - {labels: '{alertname="RefgateUnconfirmedPods"}', value: 1}
          - {labels: '{alertname="RefgateFailingOpen"}', value: 1}
          - {labels: '{alertname="RefgateReducedCoverage"}', value: 1}
          - {labels: '{alertname="RefgateCertificateExpiring"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'apiserver_admission_webhook_fail_open_count{name="other.example.com"}', values: 0+1x10}
      - {series: 'apiserver_admission_webhook_fail_open_count{name="pods.refgate.dev"}', values: 0+0x5 1+1x5}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="RefgateDown"}', value: 1}
          - {labels: '{alertname="RefgateFailingOpen"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'refgate_oldest_hold_seconds{pod="a"}', values: 0+0x20}
      - {series: 'refgate_impaired{pod="a"}', values: 1+0x20}
      - {series: 'refgate_impaired{pod="b"}', values: 0+0x9 1+0x10}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 9m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="RefgateDown"}', value: 1}
