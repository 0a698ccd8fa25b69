# Values for the chart, which between them turn on every template and branch.
default: {}
gpu:
  gpu: {count: 2}
  precision: fp16
  workers: 4
  resources: {limits: {cpu: 8, memory: 24Gi}, requests: {cpu: 4}}
  runtimeClassName: nvidia
  priorityClassName: serving
  nodeSelector: {accelerator: h100}
  tolerations: [{key: spot, operator: Exists}]
  server: {rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: In, values: [a]}]}]
volume:
  models: [/models/repository, ranker=/models/ranker.onnx]
  modelVolume: {persistentVolumeClaim: {claimName: models}}
  cacheVolume: {persistentVolumeClaim: {claimName: cache}}
  podSecurityContext: {runAsUser: null, runAsGroup: null, fsGroup: null}
  disruptionBudget: {enabled: false}
bucket:
  models: [/models/double.onnx]
  bucket: {url: s3://store/live, secret: store}
  serviceAccount: {annotations: {example.com/role: reader}}
fleet:
  models: [s3://store/live]
  envSecret: store
  server: {modelMemory: 1Gi, cacheSize: 5G, keepGoing: true, watch: true, allowBucketCode: true}
exposed:
  apiKey: {secret: key}
  hubToken: {secret: hub}
  image: {repository: example.com/ortserve, tag: "7", pullSecrets: [registry]}
  service: {type: LoadBalancer, annotations: {example.com/internal: "true"}}
  ingress:
    enabled: true
    host: models.example.com
    className: edge
    tlsSecret: tls
    annotations: {example.com/body-size: 256m}
  networkPolicy: {enabled: true, scrapers: [{namespaceSelector: {matchLabels: {team: metrics}}}]}
  env: {HF_HUB_OFFLINE: 1, OTEL_SERVICE_NAME: "a: b"}
  podLabels: {team: search}
  podAnnotations: {example.com/owner: search}
  server: {args: [--triton-metrics], deadlineMs: 2000000, memory: 1.5Gi}
triton:
  grpc:
    enabled: true
    ingress: {host: grpc.example.com, tlsSecret: edge, annotations: {example.com/protocol: GRPCS}}
  tls: {secret: own, clientCa: {secret: clients}}
  networkPolicy: {enabled: true}
hpa:
  autoscaling: {kind: hpa, minReplicas: 2, maxReplicas: 5, scaleDownSeconds: 0}
operators:
  autoscaling: {kind: keda, prometheusUrl: "http://prometheus.metrics:9090"}
  monitoring: {serviceMonitor: true, alerts: true, dashboard: true, labels: {release: metrics}}
bulk:
  gpu: {count: 1}
  server: {enabled: false}
  bulk: &bulk
    enabled: true
    volume: {persistentVolumeClaim: {claimName: data}}
    input: rows.npy
    output: answers.npy
    shards: 3
    parallelism: 2
merge:
  gpu: {count: 1}
  bulk: {<<: *bulk, merge: true}
