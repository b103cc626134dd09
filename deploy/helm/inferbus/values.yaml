# Build the project's Dockerfile, and push it where the cluster can pull it.
image:
  repository: inferbus
  tag: "" # the chart's appVersion if not given
  pullPolicy: IfNotPresent
  pullSecrets: []

# With neither URLs nor a claim, workers serve what `inferbus models push` has published.
repository:
  urls: [] # such as s3://bucket/models
  existingClaim: "" # a volume of models, mounted at /models
  credentialsSecret: "" # each key becomes a variable of the workers, such as AWS_ACCESS_KEY_ID
  controlMode: poll # none, poll or explicit

serviceAccount:
  annotations: {} # of the workers' account, for a cloud's workload identity

gateway:
  replicas: 2
  service:
    type: ClusterIP
    annotations: {}
    httpPort: 8000
    grpcPort: 8001
  requireKeys: false # demand a key before the first has been made; from then on, one is demanded anyway
  tlsSecret: "" # has tls.crt and tls.key; HTTP and gRPC then use TLS
  mutualTls: false # clients need a certificate that the same secret's ca.crt has signed
  drainSeconds: 30
  resources:
    requests: { cpu: "1", memory: 512Mi }
    limits: { memory: 4Gi }
  extraArgs: []
  extraEnv: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  replicas: 1 # unless autoscaling is on
  imageTag: "" # such as that of a build with EXTRAS=gpu
  labels: {} # for models that ask for them
  modelMemory: "" # such as 12GiB
  drainSeconds: 30
  resources:
    requests: { cpu: "1", memory: 2Gi }
    limits: { memory: 8Gi } # add nvidia.com/gpu here
  runtimeClassName: ""
  extraArgs: []
  extraEnv: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

autoscaling:
  mode: none # none, keda or hpa
  minWorkers: 1 # 0 needs keda
  maxWorkers: 8
  requestsPerWorker: 32 # live requests, waiting or running
  jobRowsPerWorker: 10000 # rows of jobs, waiting
  idleSeconds: 300 # before scaling down
  firstLoadSeconds: 900 # keda: how long the first worker has to load the models before it may be stopped
  prometheusUrl: "" # keda: a Prometheus that scrapes the gateways
  selector: "" # keda: the labels that it gives their series; namespace and service if not given

metrics:
  serviceMonitor: false # for the Prometheus operator; otherwise the service has prometheus.io annotations
  serviceMonitorLabels: {}
  interval: 15s

# The chart makes random passwords, and keeps them across upgrades. That needs a live cluster to ask, so give a secret
# of your own to anything that only runs `helm template`. docs/deploying.md lists its keys.
existingSecret: ""

# For brokers of your own: a secret that is mounted at /brokers, for their URLs to name files in.
brokerFilesSecret: ""

nats:
  urlSecret: "" # to use your own NATS: a secret with the URLs for `gateway` and `worker`
  image: nats:2.10-alpine
  producers: [] # each makes a user producer-NAME
  encryptAtRest: false
  syncEachWrite: true
  storage: 50Gi
  storageClassName: ""
  resources:
    requests: { cpu: 500m, memory: 1Gi }

redis:
  urlSecret: "" # to use your own Redis: a secret with its `url`
  image: redis:7.2-alpine
  networkPolicy: true # only this release's gateways and workers may connect
  storage: 2Gi
  storageClassName: ""
  resources:
    requests: { cpu: 100m, memory: 256Mi }
