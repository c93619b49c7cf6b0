groups:
  - name: tellwhy
    rules:
      - alert: TellwhyToolFailing
        expr: >
          sum by (agent, tool) (increase(tellwhy_tool_failures_total[5m]))
          / sum by (agent, tool) (increase(tellwhy_tool_calls_total{status=~"ok|error|unknown"}[5m]))
          > 0.1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tool }} of {{ $labels.agent }} failed in over 10% of its calls in 5 minutes."
      - alert: TellwhyUnknownWrite
        expr: sum by (agent, tool) (tellwhy_tool_calls_total{status="unknown"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "Nobody knows whether {{ $labels.tool }} took effect. See: tellwhy approvals"
      - alert: TellwhyRunsFailing
        expr: >
          sum by (agent) (increase(tellwhy_runs_total{status=~"failed|stopped"}[15m]))
          / sum by (agent) (increase(tellwhy_runs_total[15m])) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 20% of the runs of {{ $labels.agent }} end with no answer."
      - alert: TellwhyManyBlocked
        expr: >
          sum by (agent) (increase(tellwhy_verdicts_total{verdict="block"}[15m]))
          / sum by (agent) (increase(tellwhy_verdicts_total[15m])) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The policy blocks over 20% of the calls of {{ $labels.agent }}. See: tellwhy stats"
      - alert: TellwhyRunsWaiting
        expr: tellwhy_open_runs{status="waiting"} > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.agent }} has had runs waiting for 4 hours."
