#!/usr/bin/env bash
# Installs into .tools, from conda-forge, each program that the checks need and PATH lacks.
set -euo pipefail

# Each entry is a program and its packages. The clang tools are pinned because each release formats
# and warns a little differently, and clang-tidy needs the headers of clang and of its OpenMP.
wanted=(buf:buf grpcurl:grpcurl prometheus:prometheus shellcheck:shellcheck
  clang-format:clang-format=22 "clang-tidy:clang-tools=22 clang-22 llvm-openmp")

programs=()
packages=()
for entry in "${wanted[@]}"; do
  if ! command -v "${entry%%:*}" >/dev/null; then
    programs+=("${entry%%:*}")
    read -ra names <<<"${entry#*:}"
    packages+=("${names[@]}")
  fi
done
((${#packages[@]})) || exit 0

if ! command -v micromamba >/dev/null; then
  echo "The checks need ${programs[*]}. Put them on PATH, or install micromamba and they are fetched." >&2
  exit 1
fi
if [ -d .tools/conda-meta ]; then action=install; else action=create; fi
micromamba "$action" --yes --quiet --prefix "$PWD/.tools" --channel conda-forge "${packages[@]}"
