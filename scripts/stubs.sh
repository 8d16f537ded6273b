#!/usr/bin/env bash
# Generates the Python stubs of the contract into the given folder.
set -euo pipefail
mkdir -p "$1"
PATH="$PWD/.venv/bin:$PATH" python -m grpc_tools.protoc --proto_path=protos \
  --python_out="$1" --grpc_python_out="$1" --mypy_out="quiet:$1" --mypy_grpc_out="quiet:$1" \
  draftline/v1/inference.proto
