# Qwen2.5-7B on one GPU of 24 GB or more for each replica, autoscaled and monitored.
# Needs the Prometheus Operator, and a custom metrics adapter: see docs/operations.md.
engine:
  model: Qwen/Qwen2.5-7B-Instruct
  draftModel: Qwen/Qwen2.5-0.5B-Instruct

resources:
  limits:
    cpu: 4
    memory: 24Gi
    nvidia.com/gpu: 1

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

modelCache:
  kind: ephemeral
  size: 40Gi

autoscaling:
  enabled: true
  minReplicas: 1
  maxReplicas: 4

serviceMonitor:
  enabled: true
prometheusRule:
  enabled: true
dashboard:
  enabled: true
