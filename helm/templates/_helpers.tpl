{{/* Short enough for the longest suffix to stay within a 63-character label. */}}
{{- define "corepair.name" -}}
{{- $name := contains "corepair" .Release.Name | ternary .Release.Name (printf "%s-corepair" .Release.Name) -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "corepair.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The next three take (list $ COMPONENT). */}}
{{- define "corepair.selector" -}}
app.kubernetes.io/name: corepair
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "corepair.labels" -}}
{{ include "corepair.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "corepair.metadata" -}}
name: {{ include "corepair.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "corepair.labels" . | nindent 2 }}
{{- end }}

{{/* Where a pod may run, and what every pod has in common. Takes (list $ COMPONENT). */}}
{{- define "corepair.scheduling" -}}
{{- $own := get (first .).Values (last .) -}}
automountServiceAccountToken: false
# A Service named corepair would otherwise set COREPAIR_PORT, which is a setting.
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.image.pullSecrets }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
{{- end }}

{{/*
The spec of a pod that runs one of the service's commands. It ends inside the container, so that
the caller can add ports and probes. Takes (dict "root" $ "component" NAME "args" LIST).
*/}}
{{- define "corepair.pod" -}}
{{- $values := .root.Values -}}
{{ include "corepair.scheduling" (list .root .component) }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "corepair.selector" (list .root .component) | nindent 8 }}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- with $values.openstack.cloudsSecret }}
  - {name: clouds, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
  {{- end }}
  {{- range $values.extraVolumes }}
  - {{ toJson . }}
  {{- end }}
containers:
  - name: {{ .component }}
    {{- include "corepair.image" .root | nindent 4 }}
    args: {{ toJson .args }}
    resources: {{ toJson (get $values .component).resources }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      {{- if $values.openstack.cloudsSecret }}
      - {name: clouds, mountPath: /etc/openstack, readOnly: true}
      {{- end }}
      {{- range $values.extraVolumeMounts }}
      - {{ toJson . }}
      {{- end }}
    env:
      - name: COREPAIR_DATABASE
        valueFrom: {secretKeyRef: {{ toJson $values.secrets.database }}}
      - name: COREPAIR_BROKER
        valueFrom: {secretKeyRef: {{ toJson $values.secrets.broker }}}
      {{- if eq .component "api" }}
      - name: COREPAIR_ADMIN_TOKEN
        valueFrom: {secretKeyRef: {{ toJson $values.secrets.adminToken }}}
      {{- end }}
      - {name: COREPAIR_MIGRATE, value: "false"}
      - {name: COREPAIR_EMBEDDED_SCHEDULER, value: "false"}
      {{- range $name, $value := $values.settings }}
      - name: COREPAIR_{{ upper $name }}
        value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
      {{- end }}
      {{- range $values.extraEnv }}
      - {{ toJson . }}
      {{- end }}
{{- end }}

{{/* For the processes that have no port, and touch a file while they work. */}}
{{- define "corepair.aliveProbes" -}}
readinessProbe:
  exec: {command: [sh, -c, 'test -n "$(find /tmp/alive -mmin -1)"']}
  periodSeconds: 10
livenessProbe:
  exec: {command: [sh, -c, 'test -n "$(find /tmp/alive -mmin -1)"']}
  periodSeconds: 30
  failureThreshold: 10
{{- end }}
