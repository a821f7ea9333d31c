{{- $api := list . "api" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "corepair.metadata" $api | nindent 2 }}
spec:
  replicas: {{ .Values.api.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "corepair.selector" $api | nindent 6 }}
  template:
    metadata:
      labels: {{- include "corepair.labels" $api | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- $args := list "serve" "--bind" "0.0.0.0" "--port" "8000" }}
      {{- include "corepair.pod" (dict "root" . "component" "api" "args" $args) | nindent 6 }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            # Endpoints learn of a stopping pod a little after the pod does.
            preStop: {exec: {command: [sleep, "5"]}}
---
apiVersion: v1
kind: Service
metadata: {{- include "corepair.metadata" $api | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "corepair.selector" $api | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "corepair.metadata" $api | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "corepair.selector" $api | nindent 6 }}
{{- if .Values.ingress.enabled }}
{{- $host := required "ingress.host is needed when ingress.enabled is true" .Values.ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "corepair.metadata" $api | nindent 2 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ required "ingress.tlsSecret is needed: tokens must not travel in the clear" .Values.ingress.tlsSecret | quote }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "corepair.name" . }}-api, port: {name: http}}
{{- end }}
