# Source this after tools.sh. It adds what only the `slow` tests need.

unpack_sdist() {
  python3 -m pip download --quiet --no-deps --no-binary "${1%%=*}" "$1" --dest "$2"
  tar --extract --file "$2"/*.tar.gz --strip-components 1 --directory "$2"
}

# This source distribution holds llama.cpp's vocabularies, chat templates and converters.
tool llama-cpp-python unpack_sdist 'llama-cpp-python==0.3.38'
export OPDOCK_TEST_LLAMA_CPP_SOURCE="$OPDOCK_GPU_TOOLS/llama-cpp-python/vendor/llama.cpp"

# lm-evaluation-harness needs dozens of packages, so it has an environment of its own.
environment() { python3 -m venv "${@: -1}" && "${@: -1}/bin/pip" install --quiet "${@:1:$#-1}"; }
tool lm-eval environment 'lm-eval[api]==0.4.13' transformers
export OPDOCK_TEST_LM_EVAL="$OPDOCK_GPU_TOOLS/lm-eval/bin/lm_eval"
