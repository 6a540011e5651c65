#!/usr/bin/env bash
# Checks the native codec under qemu: on Arm, and on AMD processors with and without a fast pdep instruction.
# It needs an x86-64 machine with g++, g++-aarch64-linux-gnu and qemu-user, and a Python with seqrecords installed.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
native=$here/../../codecs/native
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

python "$here/seeds.py" "$build"
sources=("$here/processors.cc" "$here/target.cc")
for source in "$native"/*.cc "$native"/*/*.cc; do [[ $source == */module.cc ]] || sources+=("$source"); done
flags=(-std=c++17 -O3 -Wall -static -I"$native" -I"$build")
aarch64-linux-gnu-g++ "${flags[@]}" "${sources[@]}" -o "$build/arm"
g++ "${flags[@]}" "${sources[@]}" -o "$build/x86"

qemu-aarch64 -cpu neoverse-n1 "$build/arm" "$build"/corpus/*
for cpu in EPYC-Rome EPYC-Milan; do
  qemu-x86_64 -cpu "$cpu,check=off" "$build/x86" "$build"/corpus/*
done
