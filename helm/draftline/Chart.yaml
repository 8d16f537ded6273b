apiVersion: v2
name: draftline
description: A gRPC service for large language models, with speculative decoding over a paged KV cache
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release in which a preStop hook can sleep by default.
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, grpc, speculative-decoding]
