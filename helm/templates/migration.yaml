{{- $migration := list . "migration" -}}
apiVersion: batch/v1
kind: Job
metadata: {{- include "corepair.metadata" $migration | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{- include "corepair.labels" $migration | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- $args := list "database" "migrate" }}
      {{- include "corepair.pod" (dict "root" . "component" "migration" "args" $args) | nindent 6 }}
