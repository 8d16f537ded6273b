#!/usr/bin/env bash
# Runs dotnet with no telemetry, and with no build server left behind.
set -euo pipefail
export DOTNET_CLI_TELEMETRY_OPTOUT=1 DOTNET_NOLOGO=1 DOTNET_GENERATE_ASPNET_CERTIFICATE=false
export DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE=1 DOTNET_SKIP_WORKLOAD_INTEGRITY_CHECK=1
export DOTNET_CLI_USE_MSBUILD_SERVER=0 MSBUILDDISABLENODEREUSE=1 UseSharedCompilation=false
# The compiler ends too soon to gain from profiling itself, which costs a build a fifth of its time.
export DOTNET_TieredPGO=0

# scripts/tools.sh installs this one only when the dotnet on PATH will not do.
installed=$(cd "$(dirname "$0")/.." && pwd)/.tools/lib/dotnet
if [ -x "$installed/dotnet" ]; then
  export DOTNET_ROOT=$installed PATH=$installed:$PATH
fi
exec dotnet "$@"
