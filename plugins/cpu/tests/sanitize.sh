#!/usr/bin/env bash
# Runs the kernels' tests on every instruction set under GCC's sanitizers: `address` (with
# `undefined`) or `thread`. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"

case "${1:-}" in
  address) export OPDOCK_TEST_SANITIZER=address,undefined && runtime=libasan.so ;;
  thread) export OPDOCK_TEST_SANITIZER=thread && runtime=libtsan.so ;;
  *) echo "usage: $0 address|thread [pytest's arguments]" >&2 && exit 2 ;;
esac

export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
export TSAN_OPTIONS=halt_on_error=1:allocator_may_return_null=1
export OPENBLAS_NUM_THREADS=1
preload="$(cc -print-file-name=$runtime) $(cc -print-file-name=libstdc++.so)"
python=$(python3 -c 'import sys; print(sys.executable)')

# Older runtimes of the thread sanitizer need the addresses of mappings not to be randomized.
exec setarch --addr-no-randomize env LD_PRELOAD="$preload" "$python" -m pytest --capture=sys \
  test_blocks.py test_invariance.py test_device.py::test_it_conforms "${@:2}"
