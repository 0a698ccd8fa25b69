# For `promtool test rules`. Samples are a minute apart; a case with no exp_alerts expects silence.
rule_files: [../../deploy/ortserve/alerts.yaml]
tests:
  - name: down means every replica
    interval: 1m
    input_series:
      - {series: 'up{job="ortserve", instance="a"}', values: 0x30}
      - {series: 'up{job="ortserve", instance="b"}', values: 1x9 0x20}
      - {series: 'up{job="other", instance="c"}', values: 1x30}
    alert_rule_test:
      - {alertname: OrtserveDown, eval_time: 14m}
      - alertname: OrtserveDown
        eval_time: 15m
        exp_alerts: &down
          - exp_labels: {severity: critical, job: ortserve}
            exp_annotations:
              summary: No replica of ortserve can be scraped.
              description: Read the pods' events and the last lines of their logs.

  - name: no target at all is down too
    interval: 1m
    input_series:
      - {series: 'up{job="other", instance="c"}', values: 1x30}
    alert_rule_test:
      - {alertname: OrtserveDown, eval_time: 6m, exp_alerts: *down}

  - name: a slow start is not a dead worker
    interval: 1m
    input_series:
      - {series: 'ortserve_workers_ready{job="ortserve", instance="a", worker="0"}', values: 0x10 1x30}
      - {series: 'ortserve_workers_ready{job="ortserve", instance="a", worker="1"}', values: 0x40}
    alert_rule_test:
      - {alertname: OrtserveWorkerDown, eval_time: 10m}
      - alertname: OrtserveWorkerDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: ortserve, instance: a, worker: "1"}
            exp_annotations:
              summary: Worker 1 of a takes no batches.
              description: The log says why it cannot start. Run `ortserve doctor` in that pod.

  - name: two restarts pass, and a third on any worker does not
    interval: 1m
    input_series:
      - series: ortserve_worker_restarts_total{job="ortserve", instance="a", worker="0", reason="crash"}
        values: 0x20 1 2x30
      - series: ortserve_worker_restarts_total{job="ortserve", instance="a", worker="1", reason="crash"}
        values: 0x26 1x30
    alert_rule_test:
      - {alertname: OrtserveWorkersRestarting, eval_time: 25m}
      - alertname: OrtserveWorkersRestarting
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, job: ortserve, instance: a, reason: crash}
            exp_annotations:
              summary: Workers of a keep being replaced (crash).
              description: The log has each cause. A worker that runs out of memory counts as a crash.
      - {alertname: OrtserveWorkersRestarting, eval_time: 45m}

  - name: overload is the mean over replicas, and must last
    interval: 1m
    input_series:
      - {series: 'ortserve_load{job="ortserve", instance="a"}', values: 1.4x40}
      - {series: 'ortserve_load{job="ortserve", instance="b"}', values: 0.2x9 3 3 0.2x7 1.6x20}
    alert_rule_test:
      - {alertname: OrtserveOverloaded, eval_time: 9m}
      - {alertname: OrtserveOverloaded, eval_time: 12m}
      - alertname: OrtserveOverloaded
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, job: ortserve}
            exp_annotations:
              summary: ortserve is offered 1.5 times what it can do.
              description: Add replicas, or raise the autoscaler's maximum.

  - name: clients' mistakes neither raise an alert nor hide one
    interval: 1m
    input_series:
      - {series: 'ortserve_requests_total{job="ortserve", model="m", outcome="ok"}', values: 0+880x40}
      - {series: 'ortserve_requests_total{job="ortserve", model="m", outcome="invalid"}', values: 0+9000x40}
      - {series: 'ortserve_requests_total{job="ortserve", model="m", outcome="refused"}', values: 0+10x20 260+60x19}
      - {series: 'ortserve_requests_total{job="ortserve", model="m", outcome="expired"}', values: 0x20 40+40x19}
      - {series: 'ortserve_requests_total{job="ortserve", model="m", outcome="failed"}', values: 0+1x20 40+20x19}
      - {series: 'ortserve_requests_total{job="ortserve", model="idle", outcome="failed"}', values: 7x40}
    alert_rule_test:
      - {alertname: OrtserveMissingDeadlines, eval_time: 20m}
      - {alertname: OrtserveRequestsFailing, eval_time: 20m}
      - alertname: OrtserveMissingDeadlines
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: ortserve, model: m}
            exp_annotations:
              summary: 10% of requests to m are refused or expire.
              description: >-
                If ortserve_load is below 1, the deadline is too short for the model, --memory is
                full, or the replicas are unevenly loaded.
      - alertname: OrtserveRequestsFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: critical, job: ortserve, model: m}
            exp_annotations:
              summary: 2% of requests to m fail.
              description: The log has the cause of each 500, under the request's id.

  - name: a load that stays failed, and loads that never end
    interval: 1m
    input_series:
      - {series: 'ortserve_model_failed{job="ortserve", model="m"}', values: 0 1 1 0x16 1x20}
      - {series: 'ortserve_workers_ready{job="ortserve", instance="a", worker="0"}', values: 1x60}
      - {series: 'ortserve_model_load_seconds_sum{job="ortserve", instance="a", model="m"}', values: 0+6x20 170+50x39}
    alert_rule_test:
      - {alertname: OrtserveModelFailed, eval_time: 10m}
      - {alertname: OrtserveModelsThrashing, eval_time: 20m}
      - alertname: OrtserveModelFailed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: ortserve, model: m}
            exp_annotations:
              summary: The last load of m failed.
              description: /status has the reason, and says whether an older version still serves.
      - alertname: OrtserveModelsThrashing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: ortserve, instance: a}
            exp_annotations:
              summary: Workers of a are loading models most of the time.
              description: Raise --model-memory, or divide the models among several releases.
