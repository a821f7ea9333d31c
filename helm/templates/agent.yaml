{{/* Takes (list $ NAME ARGUMENTS). */}}
{{- define "corepair.agentContainer" -}}
{{- $own := (first .).Values.agent -}}
name: {{ index . 1 }}
{{ include "corepair.image" (first .) }}
command: [corepair-agent]
args: {{ concat (last .) (list "--state-dir" $own.stateDir) | toJson }}
workingDir: /
resources: {{ toJson $own.resources }}
securityContext:
  # libvirt's status files are root's, and the cookie of another user's thread takes SYS_PTRACE.
  runAsUser: 0
  runAsGroup: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL], add: [SYS_PTRACE]}
volumeMounts:
  # At the host's own path, which the hook records.
  - {name: state, mountPath: {{ quote $own.stateDir }}}
  - {name: libvirt-run, mountPath: /host/run/libvirt, readOnly: true, mountPropagation: HostToContainer}
  - {name: libvirt-config, mountPath: /host/etc/libvirt, readOnly: {{ ne (index . 1) "hook" }}}
  - {name: sys, mountPath: /host/sys, readOnly: true}
  - {name: proc, mountPath: /host/proc, readOnly: true}
  {{- if $own.caSecret }}
  - {name: ca, mountPath: /etc/corepair, readOnly: true}
  {{- end }}
{{- end }}

{{- if .Values.agent.enabled }}
{{- $agent := list . "agent" }}
{{- $own := .Values.agent }}
{{- if not $own.nodeSelector }}{{ fail "agent.nodeSelector must select the hypervisors" }}{{ end }}
{{- $server := $own.server | default (.Values.ingress.enabled | ternary (print "https://" .Values.ingress.host) "") }}
{{- $args := list "enrol" "--server" (required "agent.server is needed when there is no ingress" $server) "--host" "$(NODE_NAME)" }}
{{- if $own.caSecret }}{{ $args = concat $args (list "--ca-file" "/etc/corepair/ca.crt") }}{{ end }}
{{- if $own.allowHttp }}{{ $args = append $args "--allow-http" }}{{ end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "corepair.metadata" $agent | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "corepair.selector" $agent | nindent 6 }}
  template:
    metadata:
      labels: {{- include "corepair.labels" $agent | nindent 8 }}
    spec:
      {{- include "corepair.scheduling" $agent | nindent 6 }}
      priorityClassName: system-node-critical
      hostPID: true
      securityContext:
        seccompProfile: {type: RuntimeDefault}
        # The default profiles refuse the ptrace check on any process outside the container.
        appArmorProfile: {type: Unconfined}
        seLinuxOptions: {type: spc_t}
      volumes:
        - {name: state, hostPath: {path: {{ quote $own.stateDir }}, type: DirectoryOrCreate}}
        - {name: libvirt-run, hostPath: {path: {{ quote $own.libvirtRunDir }}, type: DirectoryOrCreate}}
        - {name: libvirt-config, hostPath: {path: {{ quote $own.libvirtConfigDir }}, type: DirectoryOrCreate}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: proc, hostPath: {path: /proc, type: Directory}}
        {{- with $own.caSecret }}
        - {name: ca, secret: {secretName: {{ quote . }}}}
        {{- end }}
      initContainers:
        # Trades the enrolment token for this host's own, once. The Secret may then be deleted.
        - {{- include "corepair.agentContainer" (list . "enrol" $args) | nindent 10 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: COREPAIR_ENROLMENT_TOKEN
              valueFrom: {secretKeyRef: {{ toJson (merge (dict "optional" true) $own.enrolmentToken) }}}
        {{- with $own.hookPython }}
        {{- $install := list "install" "--sysroot" "/host" "--hook-python" . }}
        - {{- include "corepair.agentContainer" (list $ "hook" $install) | nindent 10 }}
        {{- end }}
      containers:
        - {{- include "corepair.agentContainer" (list . "agent" (list "run" "--sysroot" "/host")) | nindent 10 }}
{{- end }}
