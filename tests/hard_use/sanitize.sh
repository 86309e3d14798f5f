#!/usr/bin/env bash
# The tests of the C kernels under AddressSanitizer and UBSan, in a copy of the checkout. It needs gcc.
set -euo pipefail
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r "$(dirname "$0")"/../../{msprobe,tests,configs,pyproject.toml} "$copy"
cd "$copy"
find msprobe -name "*.so" -delete
for source in $(find msprobe -name "*.c"); do
    gcc -shared -fPIC -O2 -g -fopenmp-simd -fno-trapping-math -fno-math-errno \
        -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
        -I "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
        "$source" -o "${source%.c}.so"
done
# Python's own allocator would hide small overruns, and Python leaks at exit by design.
export PYTHONPATH="$copy" PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 CI=true
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
export LD_PRELOAD
python -c 'import msprobe.core.statistics._kernel as kernel; print(kernel.__file__)'
python -m pytest -q -s tests/core/test_kernel_properties.py tests/pytorch/record/test_sketches.py tests/pytorch/record/test_row_sums.py \
    tests/pytorch/monitoring/test_short_sketches.py tests/formats/test_xlsx_rows.py tests/dump/test_compiled_values.py \
    tests/profiler/test_compiled_traces.py tests/profiler/test_trace_reading.py
python tests/hard_use/fuzz.py 500 array_files tensor_dumps
