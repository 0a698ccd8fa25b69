# As on the command line: hf://owner/name, s3://, gs:// or az://, a path under /models, or name=any.
models:
  - hf://Xenova/all-MiniLM-L6-v2

image:
  # Build it from the Dockerfile, and push it where the cluster can pull it.
  repository: ortserve
  # By default the chart's appVersion, with -cuda when gpu.count is above 0.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# A volume to mount read-only at /models, such as {persistentVolumeClaim: {claimName: models}}.
modelVolume: {}
# Or a folder in a bucket, which an init container copies to /models.
bucket:
  # s3://bucket/folder, gs://bucket/folder or az://container/folder.
  url: ""
  # A Secret of environment variables for rclone. Without it, the pod's own identity is used.
  secret: ""
  image: rclone/rclone:1.73.3
# Holds downloads and derived models. By default an emptyDir, which each new pod fills again.
cacheVolume: {}

# The Secret that holds the bearer tokens, one on each line. Without one, the routes are open.
apiKey:
  secret: ""
  key: api-key
# The Secret that holds a Hugging Face token, for private models.
hubToken:
  secret: ""
  key: token

tls:
  # A kubernetes.io/tls Secret. With one, HTTP and gRPC speak TLS alone, and follow its renewals.
  secret: ""
  # The Secret that holds the authorities of which clients need a certificate.
  clientCa:
    secret: ""
    key: ca.crt

# The server counts its cores from the CPU limit. Requests default to the limits.
resources:
  limits:
    cpu: 2
    memory: 4Gi
gpu:
  # For each pod.
  count: 0
  resource: nvidia.com/gpu
precision: fp32
# Worker processes in each pod; 0 decides by the GPUs or the cores.
workers: 0

server:
  enabled: true
  # Ignored while autoscaling.
  replicas: 2
  # For requests that state none.
  deadlineMs: 30000
  # For requests in flight. By default a quarter of the memory limit; the models need the rest.
  memory: ""
  # For each worker's models, which then load on demand. By default every worker holds them all.
  modelMemory: ""
  # For rewritten models in cacheVolume. By default 20Gi.
  cacheSize: ""
  # Start though some models cannot load.
  keepGoing: false
  # Follow the models' files, and any bucket that `models` names.
  watch: false
  # Run a pipeline.py or model.py from a bucket that `models` names.
  allowBucketCode: false
  logFormat: json
  # Further flags, such as [--triton-metrics, --max-body=64MiB].
  args: []
  # The longest that downloading and loading the models may take.
  startupSeconds: 900
  # How long a deleted pod goes on serving, while proxies and clients move to the others.
  preStopSeconds: 10
  # The longest deadline that clients ask for, where that is above deadlineMs.
  drainSeconds: 0
  # An update needs room for one more pod. With no GPU to spare, swap the two numbers.
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  # none, hpa (needs prometheus-adapter) or keda.
  kind: none
  minReplicas: 2
  maxReplicas: 10
  # The mean ortserve_load to hold. What is left below 1 absorbs growth while a new pod loads.
  targetLoad: 0.7
  scaleDownSeconds: 300
  # Where KEDA finds Prometheus.
  prometheusUrl: ""

service:
  type: ClusterIP
  port: 80
  annotations: {}

grpc:
  enabled: false
  # On the Service.
  port: 8001
  # A second Ingress, of the class below, since controllers take the protocol from an annotation.
  ingress:
    host: ""
    tlsSecret: ""
    annotations: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: false
  # NetworkPolicy peers. By default, the pods of this namespace.
  clients:
    - podSelector: {}
  scrapers:
    - podSelector: {}

monitoring:
  # These two need prometheus-operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar. One release's is enough for all.
  dashboard: false
  interval: 15s
  # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}

# `ortserve predict` over one file, as an Indexed Job with a pod for each shard.
bulk:
  enabled: false
  # Mounted at /data by every shard, so ReadWriteMany if they run on several nodes.
  volume: {}
  input: ""
  output: ""
  # By default the only one of `models`.
  model: ""
  shards: 4
  # How many run at once; 0 is all.
  parallelism: 0
  # For each shard. A retry resumes, and an eviction does not count.
  retries: 3
  # Further flags, such as [--keep=id].
  args: []
  # Set once the shards are finished, to run `ortserve merge` in their place.
  merge: false

serviceAccount:
  annotations: {}
# Environment variables by name, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}
# A Secret of further ones, such as the keys of a bucket that `models` names.
envSecret: ""
podAnnotations: {}
podLabels: {}
# Set these to null where the platform assigns them, as OpenShift does.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
runtimeClassName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
