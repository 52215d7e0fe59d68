#!/bin/sh
# Runs a command with GCC's sanitizers loaded, as a library that was built with SANITIZE needs:
#     sh sanitized.sh opdock conform example --profile quick
set -eu

# Python frees little at exit, the suite asks for impossible sizes, and a large quarantine of freed
# memory would look like a leak. A report then aborts, which the suite shows as a crash of its case.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=16:abort_on_error=1
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1
# The sanitizer must find C++'s runtime too, since some of Python's packages throw exceptions.
LD_PRELOAD="$(${CC:-cc} -print-file-name=libasan.so) $(${CC:-cc} -print-file-name=libstdc++.so)"
export LD_PRELOAD
exec "$@"
