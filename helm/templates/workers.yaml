{{- $options := dict "worker" (list "--concurrency" (toString .Values.worker.concurrency)) "scheduler" (list "--periodic") }}
{{- range $component, $own := $options }}
{{- $part := list $ $component }}
{{- $args := concat (list "worker" "--alive-file" "/tmp/alive") $own }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "corepair.metadata" $part | nindent 2 }}
spec:
  replicas: {{ (get $.Values $component).replicas }}
  selector:
    matchLabels: {{- include "corepair.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "corepair.labels" $part | nindent 8 }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      # Time to finish running jobs. Another pod takes over an interrupted job.
      terminationGracePeriodSeconds: 120
      {{- include "corepair.pod" (dict "root" $ "component" $component "args" $args) | nindent 6 }}
          {{- include "corepair.aliveProbes" $ | nindent 10 }}
{{- end }}
