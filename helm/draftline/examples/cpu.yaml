# SmolLM2-1.7B at 8 bits, drafted by the 135M, on two replicas of four cores.
replicaCount: 2

engine:
  weights: int8

resources:
  limits:
    cpu: 4
    memory: 8Gi
