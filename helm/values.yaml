# No image is published: build the Dockerfile, push it, and name it here.
image:
  repository: corepair
  tag: ""  # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []  # As [{name: ...}].

# Keys of Secrets that exist before the chart is installed. The chart holds no secret itself.
secrets:
  database: {name: corepair, key: database}  # postgresql://user:password@host/name
  broker: {name: corepair, key: broker}  # redis://:password@host:6379/0
  adminToken: {name: corepair, key: admin-token}

# Each becomes COREPAIR_ and its name in capitals, such as `default_tier: tenant`.
settings: {}

openstack:
  cloudsSecret: ""  # A Secret with the key clouds.yaml. Also set settings.openstack_cloud.

# For every pod but the agent's.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}

# Every process holds the whole fleet in memory. These suit some 2,000 hosts. If you set a limit for
# the API, leave memory for the two child processes in which it makes large billing reports.
api:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

worker:
  replicas: 1
  concurrency: 2
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []

# One leads, and the others stand by.
scheduler:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

migration:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

service:
  type: ClusterIP
  port: 8000

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# For hypervisors that are nodes of this cluster. The namespace must allow privileged pods.
agent:
  enabled: false
  server: ""  # By default, https:// and ingress.host.
  allowHttp: false
  caSecret: ""  # A Secret with the key ca.crt, for a private authority.
  enrolmentToken: {name: corepair-enrolment, key: token}
  libvirtRunDir: /run/libvirt
  libvirtConfigDir: /etc/libvirt
  stateDir: /var/lib/corepair-agent  # libvirtd must see it at this path.
  hookPython: /usr/bin/python3  # 3.11 or newer, as libvirtd sees it. Empty installs no hook.
  resources:
    requests: {cpu: 50m, memory: 96Mi}
  nodeSelector: {}  # Required: the hypervisors, such as {openstack-compute-node: enabled}.
  tolerations: [{operator: Exists}]

monitoring:
  serviceMonitor: false  # These two need the Prometheus Operator.
  alerts: false
  tokenSecret: {name: corepair-metrics, key: token}  # A reader's token, for the ServiceMonitor.
  labels: {}  # Those by which your Prometheus selects them.
  dashboard: false  # A ConfigMap for Grafana's sidecar.
