# Llama-3.3-70B on four GPUs of 80 GB for each replica, under TLS and tokens.
# Needs the Prometheus Operator, and the three Secrets named here: see docs/operations.md.
replicaCount: 2

engine:
  model: meta-llama/Llama-3.3-70B-Instruct
  draftModel: Qwen/Qwen2.5-Coder-0.5B-Instruct
  tensorParallel: 4

resources:
  limits:
    cpu: 16
    memory: 128Gi
    nvidia.com/gpu: 4

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# 141 GB is downloaded once, for all replicas and releases to come.
modelCache:
  kind: persistent
  accessMode: ReadWriteMany
  size: 200Gi

# A surge would wait for four spare GPUs. One replica serves while the other is replaced.
rollout:
  maxSurge: 0
  maxUnavailable: 1

lifecycle:
  loadSeconds: 3600
  drainSeconds: 300

hubToken:
  secretName: draftline-hub
tls:
  secretName: draftline-tls
authTokens:
  secretName: draftline-tokens
test:
  token:
    secretName: draftline-tokens

networkPolicy:
  enabled: true
  scrapers:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

serviceMonitor:
  enabled: true
prometheusRule:
  enabled: true
