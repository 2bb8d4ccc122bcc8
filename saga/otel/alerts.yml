# Prometheus rules for the metrics of saga.otel. Add this file to `rule_files`.
#
# increase() cannot see the first sample of a series, so the alerts on counters also look for a new series above zero.
# Every process reports the same gauges, so those are taken with max.
groups:
  - name: saga
    rules:
      - record: saga:unconfirmed_claims:ratio_rate1h
        expr: |
          sum by (job, saga_source) (rate(saga_claims_total{saga_status!="confirmed"}[1h]))
          / sum by (job, saga_source) (rate(saga_claims_total[1h]))

      - alert: SagaClaimWithoutConfirmation
        expr: |
          sum by (job, saga_source) (
            increase(saga_claims_total{saga_status="unconfirmed", saga_source!="implied"}[15m]) > 0
            or (saga_claims_total{saga_status="unconfirmed", saga_source!="implied"} > 0
                unless saga_claims_total offset 15m)
          )
        labels:
          severity: warning
        annotations:
          summary: A model or a tool said that something was done, and it was not.

      - alert: SagaClaimBeforeTerminalStatus
        expr: |
          sum by (job, saga_source) (
            increase(saga_claims_total{saga_status="premature"}[15m]) > 0
            or (saga_claims_total{saga_status="premature"} > 0 unless saga_claims_total offset 15m)
          )
        labels:
          severity: warning
        annotations:
          summary: A model answered while a write had no final outcome.

      # An implied claim may be an honest report of a failure, so one is no cause for alarm.
      - alert: SagaUnconfirmedClaimRateHigh
        expr: |
          saga:unconfirmed_claims:ratio_rate1h > 0.1
          and sum by (job, saga_source) (increase(saga_claims_total[1h])) >= 20
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over a tenth of the last hour's claims were not confirmed.

      - alert: SagaAuditMismatch
        expr: max by (saga_journal) (saga_disputed{saga_source="audit"}) > 0
        labels:
          severity: critical
        annotations:
          summary: The system of record lacks a confirmed call. Run `saga attention`.

      - alert: SagaOutcomeUnknown
        expr: max by (saga_journal) (saga_unknown_age_seconds) > 900
        labels:
          severity: critical
        annotations:
          summary: A write sent over 15 minutes ago may or may not have happened. Run `saga attention`.

      - alert: SagaNeedsAttention
        expr: max by (saga_journal) (saga_attention) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A saga waits for a person. Run `saga attention`.

      - alert: SagaOutboxLag
        expr: max by (saga_journal) (saga_outbox_lag_seconds) > 60
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Work is due, and no worker takes it. Check that one runs, with all the effects registered.

      - alert: SagaJournalDown
        expr: min by (saga_journal) (saga_journal_up) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A process cannot read the journal, so it sends nothing and its other gauges are missing.
