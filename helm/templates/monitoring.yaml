{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "corepair.metadata" (list . "metrics") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # Gives the targets job="corepair", which the alert rules and the dashboard select.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "corepair.selector" (list . "api") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 30s
      authorization:
        credentials: {{ toJson $monitoring.tokenSecret }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "corepair.metadata" (list . "alerts") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "corepair.metadata" (list . "grafana") | nindent 2 }}
    grafana_dashboard: "1"
data:
  corepair.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
