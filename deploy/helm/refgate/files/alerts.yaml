# Each alert has an entry under its name in docs/runbook.md.
groups:
  - name: refgate
    rules:
      - alert: RefgateHeldTooLong
        expr: max(refgate_oldest_hold_seconds) > 600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A Pod or Job has been held for more than 10 minutes. Run refgate status -A.
      - alert: RefgateUnconfirmedPods
        expr: max(refgate_unconfirmed_pods) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A Pod runs without the configuration that its release meant. refgate status -A says how to restart it.
      - alert: RefgateFailingOpen
        # The API server's own count is the better one, but a managed cluster may not expose it.
        expr: >-
          sum(increase(refgate_unchecked_pods_total[10m])) > 0
          or sum(increase(apiserver_admission_webhook_fail_open_count{name=~"(pods|jobs)\\.refgate\\.dev"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Pods are being created without refgate's check. Run refgate doctor.
      - alert: RefgateDown
        expr: absent(refgate_oldest_hold_seconds) or min(refgate_impaired) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of refgate is reporting, or none can work, so held Pods are not being released.
      - alert: RefgateReducedCoverage
        expr: max(refgate_coverage_reduced) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: refgate cannot probe every API server, so a stale cache can go unnoticed.
      - alert: RefgateCertificateExpiring
        expr: min(refgate_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The webhook's certificate expires within 7 days.
