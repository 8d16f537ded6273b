#!/usr/bin/env bash
# Unpacks promtool into .tools from Debian's packages, unless PATH has it. conda-forge's Prometheus lacks it.
set -euo pipefail
! command -v promtool >/dev/null || exit 0

if ! command -v apt-get >/dev/null; then
  echo "The checks need promtool, which comes with Prometheus. Put it on PATH." >&2
  exit 1
fi
destination=$PWD/.tools/bin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# With lists of its own, apt needs no root and changes nothing on the system.
mkdir partial
apt=(apt-get -qq -o "Dir::State::lists=$work" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update
# It has a package of its own after Debian 12.
"${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus
dpkg-deb --extract ./*.deb unpacked
install -D unpacked/usr/bin/promtool "$destination/promtool"
