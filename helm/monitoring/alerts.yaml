# A plain Prometheus rule file. Every replica reports the same gauges, hence the max().
# docs/operations.md says what to do about each alert.
groups:
  - name: corepair
    rules:
      - alert: CorepairDown
        expr: absent(up{job="corepair"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No API replica answers. Nova places by its cached policy, without counting cores."}
      - alert: CorepairDatabaseDown
        expr: max(corepair_database_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No API replica reaches the database."}
      - alert: CorepairPlacementsPaused
        expr: max(corepair_placements_paused) == 1
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Placements are paused, as they are after a restore."}
      - alert: CorepairFilterAuthFailing
        expr: max(corepair_filter_auth_failing) == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The Nova filter's token is rejected. Nova places by its cached policy, without holds."}
      - alert: CorepairIsolationViolated
        expr: max(corepair_vm_isolation{status="violated"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} VMs are not isolated as their boundary promises."}
      - alert: CorepairMostAgentsSilent
        expr: max(corepair_agents_mass_silence) == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Most agents went silent at once."}
      - alert: CorepairAgentsSilent
        expr: max(corepair_agents{state="silent"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} hosts have a silent agent, and take no isolated VM."}
      - alert: CorepairAgentsUnconfirmed
        expr: max(corepair_agents_unconfirmed) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} agents hold newer policy than the database."}
      - alert: CorepairHostsOverfull
        expr: max(corepair_hosts_overfull) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} hosts have more VMs than fit."}
      - alert: CorepairCapacityLow
        expr: >-
          max(corepair_cores_used) / max(corepair_cores) > 0.9
          or max(corepair_memory_used_mb) / max(corepair_memory_mb) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of the cores or memory is used."}
      - alert: CorepairRequestsFailing
        expr: >-
          sum(rate(corepair_http_requests_total{status=~"5.."}[5m]))
          / sum(rate(corepair_http_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests get a 5xx."}
      - alert: CorepairSchedulerDown
        expr: max(corepair_scheduler_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "No scheduler leads, so syncs, plans and audits stand still."}
      - alert: CorepairPeriodicWorkFailing
        expr: max by (work) (corepair_periodic_failures) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.work }} has failed {{ $value }} times in a row."}
      - alert: CorepairPeriodicWorkStuck
        expr: max by (work) (corepair_periodic_overdue_seconds) > 900 and on () max(corepair_scheduler_up) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.work }} has run for {{ $value | humanizeDuration }}."}
      - alert: CorepairJobsWaiting
        expr: max(corepair_job_wait_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A job has waited {{ $value | humanizeDuration }} for a worker."}
      - alert: CorepairMoveStuck
        expr: max(corepair_plan_move_seconds) > 7200
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A move has held two hosts for {{ $value | humanizeDuration }}."}
