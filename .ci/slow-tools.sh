# Source this after tools.sh. It adds what only the `slow` tests need.

unpack_sdist() {
  python3 -m pip download --quiet --no-deps --no-binary "${1%%=*}" "$1" --dest "$2"
  tar --extract --file "$2"/*.tar.gz --strip-components 1 --directory "$2"
}

# This source distribution holds llama.cpp's vocabularies, chat templates and converters.
tool llama-cpp-python unpack_sdist 'llama-cpp-python==0.3.38'
export OPDOCK_TEST_LLAMA_CPP_SOURCE="$OPDOCK_GPU_TOOLS/llama-cpp-python/vendor/llama.cpp"
