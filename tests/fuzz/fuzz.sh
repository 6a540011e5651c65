#!/usr/bin/env bash
# Fuzzes the native codec under AddressSanitizer and UBSan: fuzz.sh [SECONDS [FOLDER]]
# It needs clang with libFuzzer, llvm-cov, and a Python with seqrecords installed. The corpus and any failing input are
# saved in FOLDER. To run a failing input again, use `FOLDER/fuzzer FILE`.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
native=$here/../../codecs/native
seconds=${1:-600}
folder=${2:-$here/../../build/fuzz}

python "$here/seeds.py" "$folder"
cd "$folder"
sources=("$native/vector/kernels.cc")
for source in "$native"/*.cc; do [[ $source == */module.cc || $source == */encoder.cc ]] || sources+=("$source"); done
clang++ -std=c++17 -O1 -gline-tables-only -DSEQRECORDS_SANITIZE -fsanitize=fuzzer,address,undefined \
    -fno-sanitize-recover=all -fprofile-instr-generate -fcoverage-mapping -I"$native" -I. \
    "$here/target.cc" "${sources[@]}" -o fuzzer

LLVM_PROFILE_FILE=fuzzer.profraw ./fuzzer corpus -max_total_time="$seconds" -max_len=8192 -timeout=20 \
    -malloc_limit_mb=64 -print_final_stats=1
llvm-profdata merge fuzzer.profraw -o fuzzer.profdata
llvm-cov report fuzzer -instr-profile=fuzzer.profdata -ignore-filename-regex='target\.cc|plans\.inc'
