# A plain Prometheus rule file, for a scrape job named ortserve. The chart puts its own release in
# that selector's place.
groups:
  - name: ortserve
    rules:
      - alert: OrtserveDown
        expr: max by (namespace, job) (up{job="ortserve"}) == 0 or absent(up{job="ortserve"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} can be scraped.
          description: Read the pods' events and the last lines of their logs.

      - alert: OrtserveWorkerDown
        expr: ortserve_workers_ready{job="ortserve"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} of {{ $labels.instance }} takes no batches.
          description: The log says why it cannot start. Run `ortserve doctor` in that pod.

      - alert: OrtserveWorkersRestarting
        expr: |
          sum by (namespace, job, instance, reason) (
            increase(ortserve_worker_restarts_total{job="ortserve"}[15m])
          ) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Workers of {{ $labels.instance }} keep being replaced ({{ $labels.reason }}).
          description: The log has each cause. A worker that runs out of memory counts as a crash.

      - alert: OrtserveOverloaded
        expr: |
          avg by (namespace, job) (
            avg_over_time(ortserve_load{job="ortserve"}[1m]) and ortserve_load{job="ortserve"}
          ) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.job }} is offered {{ $value | printf "%.1f" }} times what it can do.'
          description: Add replicas, or raise the autoscaler's maximum.

      - alert: OrtserveMissingDeadlines
        expr: |
          sum by (namespace, job, model) (
            rate(ortserve_requests_total{job="ortserve", outcome=~"refused|expired"}[5m])
          ) / sum by (namespace, job, model) (
            rate(ortserve_requests_total{job="ortserve", outcome!="invalid"}[5m])
          ) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests to {{ $labels.model }} are refused or expire.'
          description: >-
            If ortserve_load is below 1, the deadline is too short for the model, --memory is full,
            or the replicas are unevenly loaded.

      - alert: OrtserveRequestsFailing
        expr: |
          sum by (namespace, job, model) (
            rate(ortserve_requests_total{job="ortserve", outcome="failed"}[5m])
          ) / sum by (namespace, job, model) (
            rate(ortserve_requests_total{job="ortserve", outcome!="invalid"}[5m])
          ) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail.'
          description: The log has the cause of each 500, under the request's id.

      - alert: OrtserveModelFailed
        expr: max by (namespace, job, model) (ortserve_model_failed{job="ortserve"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The last load of {{ $labels.model }} failed.
          description: /status has the reason, and says whether an older version still serves.

      - alert: OrtserveModelsThrashing
        expr: |
          sum by (namespace, job, instance) (
            rate(ortserve_model_load_seconds_sum{job="ortserve"}[5m])
          ) / count by (namespace, job, instance) (ortserve_workers_ready{job="ortserve"}) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers of {{ $labels.instance }} are loading models most of the time.
          description: Raise --model-memory, or divide the models among several releases.
