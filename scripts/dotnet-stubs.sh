#!/usr/bin/env bash
# Generates the C# stubs of the contract into the given folder, with the protoc that tools.sh pins.
set -euo pipefail
PATH=$PWD/.tools/bin:$PATH
mkdir -p "$1"
protoc --proto_path=protos --plugin=protoc-gen-grpc="$(command -v grpc_csharp_plugin)" \
  --csharp_out="$1" --grpc_out="no_server:$1" draftline/v1/inference.proto
