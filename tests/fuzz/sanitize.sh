#!/usr/bin/env bash
# Runs the codec's tests on a build with AddressSanitizer and UBSan: sanitize.sh [PYTEST ARGUMENTS]
# It needs g++, and a python that has the test extra. The build goes to a temporary folder.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

cp -R codecs/seqcodecs "$build"  # Its native codec is replaced below.
flags=(-std=c++17 -O1 -g1 -fPIC -fvisibility=hidden -fsanitize=address,undefined -fno-sanitize-recover=all)
include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
(cd codecs/native && for folder in */; do mkdir "$build/$folder"; done)
(cd codecs/native && printf '%s\n' *.cc */*.cc | xargs -P "$(nproc)" -I {} g++ "${flags[@]}" -I"$include" \
    -DSEQRECORDS_SANITIZE -DPy_LIMITED_API=0x030B0000 -DPY_SSIZE_T_CLEAN -c {} -o "$build/{}.o")
g++ "${flags[@]}" -shared "$build"/*.o "$build"/*/*.o -o "$build/seqcodecs/_native.abi3.so"

# Python itself is not built with the sanitizer, whose runtime must come first and must find C++'s throw after it.
# Python also frees little at its exit. --capture=sys lets a report reach the terminal.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=5 UBSAN_OPTIONS=print_stacktrace=1 \
    PYTHONPATH=$build SANITIZED=$build python - "${@:-tests/codecs}" <<'PYTHON'
import os
import sys

import pytest

from seqcodecs import _native

if not os.path.samefile(os.path.dirname(_native.__file__), os.path.join(os.environ["SANITIZED"], "seqcodecs")):
    sys.exit(f"{_native.__file__} was loaded in place of the sanitized build")
print(f"testing {_native.__file__}")
sys.exit(pytest.main(["--capture=sys", "-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
PYTHON
