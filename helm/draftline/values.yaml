# docs/operations.md is the guide, and docs/configuration.md describes the server's flags.
# These defaults serve SmolLM2-1.7B on a CPU, in plain text, to anyone in the cluster.

image:
  # No image is published: build the Dockerfile, and push it where the cluster can pull it.
  repository: draftline
  # Empty is the chart's appVersion and -cpu, or -cuda if `resources` has a GPU.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Each key is the flag of the same name: kvBlocks is --kv-blocks. Null leaves it to the server.
engine:
  # A hub name, owner/repo:FILE.gguf, or a folder or GGUF file in one of `extraVolumes`.
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  # Its name over HTTP. Null is `model`.
  servedModelName: null
  draftModel: null
  speculation: auto
  weights: auto
  draftWeights: auto
  # With a GPU, auto is passed as triton, so that a Pod that cannot use it fails and does not crawl.
  backend: auto
  cpuIsa: auto
  deterministic: false
  # On GPUs, this must be their number.
  tensorParallel: 1
  kvBlocks: null
  # 16, the default, or 8.
  kvCacheBits: null
  # For a hybrid model, such as Qwen3.5. Three quarters of them is the most requests that run at once.
  recurrentStates: null
  blockSize: 16
  maxRunning: 64
  maxWaiting: 256
  promptBudget: null
  threads: null
  # An idle Pod spends this long on its draft table, 600 by default, which a CPU autoscaler sees as load.
  draftTableSeconds: null

# The server sizes its threads and its cache from these limits. Requests default to them.
# A limit such as `nvidia.com/gpu: 1` selects the CUDA image and the triton backend.
resources:
  limits:
    cpu: 4
    memory: 12Gi

# /dev/shm, through which ranks talk when tensorParallel is above 1. What is used counts as memory.
sharedMemory: 8Gi

# Where downloaded models are kept.
modelCache:
  # emptyDir: on the node's disk, so each new Pod downloads.
  # ephemeral: the same, on a volume that each Pod claims for itself.
  # persistent: one claim for all Pods, which outlives them and the release.
  kind: emptyDir
  size: 20Gi
  # Null is the cluster's default.
  storageClassName: null
  # For persistent. ReadWriteOnce serves one node, so it needs one replica and rollout.maxSurge 0.
  accessMode: ReadWriteMany
  # For persistent: a claim of your own, with that accessMode.
  existingClaim: ""

# The server's --cache-dir: the draft table, and a prefix cache that is as sensitive as the prompts.
diskCache:
  # none, or as for modelCache. Only persistent serves later Pods and other replicas.
  kind: none
  # The prefix cache takes four fifths of it. With an existingClaim, give that claim's size.
  size: 20Gi
  # False keeps only the draft table, which holds nobody's data.
  keepsPrefixes: true
  storageClassName: null
  accessMode: ReadWriteMany
  existingClaim: ""

# A Hugging Face token, for gated and private models.
hubToken:
  secretName: ""
  key: token

# The server rereads these three Secrets when they change.
tls:
  # Holds tls.crt and tls.key. Empty serves plain text.
  secretName: ""
  # For mutual TLS: the authority that signs callers' certificates.
  clientCA:
    secretName: ""
    key: ca.crt
# Bearer tokens, as lines of `tenant token`.
authTokens:
  secretName: ""
  key: tokens

# Ignored under autoscaling.
replicaCount: 1

# Needs an adapter that serves draftline_requests_waiting and _running as custom metrics.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Replicas are added while more requests than this wait in each, on average.
  waitingRequests: 4
  # The same for running requests. It keeps busy replicas once the queue is gone.
  # Null is three quarters of engine.maxRunning.
  runningRequests: null
  # Loading is slow, so a replica is given up only after this long without need.
  scaleDownSeconds: 900

# A new Pod is ready before an old one drains. That needs room for one more Pod:
# with no GPU to spare, set maxSurge 0 and maxUnavailable 1.
rollout:
  maxSurge: 1
  maxUnavailable: 0
  # How long a new Pod is ready before the next old one goes, so that clients have found it in DNS.
  minReadySeconds: 60

disruptionBudget:
  enabled: true
  maxUnavailable: 1

lifecycle:
  # How long downloading and loading may take before the container is restarted.
  loadSeconds: 1800
  # How long the engine may owe an answer before the container is restarted.
  stuckSeconds: 120
  # How long a Pod that is being deleted still takes calls, while routes and DNS forget it.
  preStopSeconds: 10
  # How long open streams may then go on. Make it the length of your longest.
  drainSeconds: 120
  # Null is the two above, and 10 seconds to exit.
  terminationGracePeriodSeconds: null

# Where the container listens. In an IPv6 cluster, the host is "::".
listen:
  host: 0.0.0.0
  grpc: 50051
  health: 50052
  metrics: 9464
  # A port for OpenAI's API, such as 8000, which both Services then have too. Null serves none.
  http: null

service:
  type: ClusterIP
  port: 50051
  # Empty is grpc, or tls under TLS, which a mesh must pass through unread.
  appProtocol: ""
  annotations: {}

networkPolicy:
  enabled: false
  # Peers that may call. The default is the release's namespace. `helm test` always may.
  clients:
    - podSelector: {}
  # Peers that may read /metrics.
  scrapers: []
  # Null leaves egress open. A list of rules must allow DNS, the hub and any trace collector.
  egress: null

logLevel: info
# An OTLP collector's gRPC address, such as http://collector.monitoring:4317.
otlpEndpoint: ""

# The first two need the Prometheus Operator, and the labels by which your Prometheus selects them.
serviceMonitor:
  enabled: false
  labels: {}
  # At most 30s, or a stuck engine could be restarted between two scrapes.
  interval: 15s
prometheusRule:
  enabled: false
  labels: {}
  # Added to every alert, for routing.
  alertLabels: {}
  # The names of alerts to leave out.
  disabled: []
# A ConfigMap for Grafana's sidecar. One dashboard shows every release, so enable it in only one.
dashboard:
  enabled: false
  # Empty is the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

# `helm test` streams a few tokens through the Service. The notes use the same credentials.
test:
  enabled: true
  # Under TLS, the authority that signed the server's certificate.
  ca:
    # Empty is tls.secretName.
    secretName: ""
    # Empty trusts the public authorities.
    key: ca.crt
  # A name in the server's certificate. Empty is SERVICE.NAMESPACE.svc.
  serverName: ""
  # Under mutual TLS. Holds tls.crt and tls.key.
  clientCertificate:
    secretName: ""
  # With authTokens: one of the tokens, alone.
  token:
    secretName: ""
    key: token

# These meet the restricted Pod Security profile.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Otherwise every start would walk the whole model cache.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

nameOverride: ""
fullnameOverride: ""
# The server never calls Kubernetes, so no token is mounted.
serviceAccountName: ""
priorityClassName: ""
runtimeClassName: ""
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
# Empty spreads the replicas over nodes where it can.
topologySpreadConstraints: []
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
