# Source this from the repository's root. It installs the compilers, software drivers and oracles
# that the tests need, with apt, pip and micromamba, and points the tests at them. They take 3.1 GB.

export OPDOCK_GPU_TOOLS="${OPDOCK_GPU_TOOLS:-$PWD/build/gpu-tools}"

debian() {
  if ! dpkg --status "$@" >/dev/null 2>&1; then
    apt-get update
    apt-get install --yes --no-install-recommends "$@"
  fi
}

# Runs a command that fills the folder $1, unless the same command already has.
tool() {
  local folder="$OPDOCK_GPU_TOOLS/$1"
  shift
  if [ "$(cat "$folder.done" 2>/dev/null)" != "$*" ]; then
    rm -rf "$folder" "$folder.done"
    mkdir -p "$OPDOCK_GPU_TOOLS"
    "$@" "$folder" && echo "$*" >"$folder.done"
  fi
}

wheels() { tool "$1" python3 -m pip install --quiet --no-deps --no-compile "${@:2}" --target; }
conda_forge() { tool "$1" micromamba create --quiet --yes -c conda-forge "${@:2}" --prefix; }

debian build-essential libvulkan1 mesa-vulkan-drivers vulkan-validationlayers oclgrind

# playwright drives it through the chat page.
debian chromium

# With SIMDe the AVX-512 and NEON kernels run on any processor. Debian's is too old.
conda_forge simde 'simde=0.8'
export OPDOCK_TEST_SIMDE="$OPDOCK_GPU_TOOLS/simde/include"

# Debian's lavapipe has the strictest limits, and conda-forge's has cooperative matrices.
conda_forge vulkan 'mesa-lavapipe=26' vulkan-validation-layers 'glslang=16.6'
export VK_ICD_FILENAMES="/usr/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
export OPDOCK_TEST_NEWER_LAVAPIPE="$OPDOCK_GPU_TOOLS/vulkan"
export OPDOCK_VULKAN_VALIDATE=1
export PATH="$PATH:$OPDOCK_GPU_TOOLS/vulkan/bin"

# Only conda-forge's PoCL has subgroups. Oclgrind covers the kernels without them.
conda_forge pocl 'pocl-cpu=7'
export OCL_ICD_VENDORS="$OPDOCK_GPU_TOOLS/pocl/etc/OpenCL/vendors"

# No two builds of CuPy can share an environment, so each has a folder.
wheels cupy-cuda12 'cupy-cuda12x~=14.2.0' 'cuda-pathfinder==1.*'
wheels cupy-cuda13 'cupy-cuda13x~=14.2.0' 'cuda-pathfinder==1.*'
wheels cupy-rocm7 'cupy-rocm-7-0~=14.2.0'
wheels nvrtc12 'nvidia-cuda-nvrtc-cu12==12.9.*'
wheels nvrtc13 'nvidia-cuda-nvrtc==13.*'
wheels nvdisasm 'nvidia-cuda-nvdisasm==13.*'
conda_forge hiprtc 'hip-runtime-amd=6.3'

# The tests compare tokenizers, GGUF files, weight types and vision towers with llama.cpp's.
conda_forge llama.cpp 'llama.cpp=9222=cpu*'
export PATH="$PATH:$OPDOCK_GPU_TOOLS/llama.cpp/bin"
# The ggml plugin's tests use its libraries. OPDOCK_GGML_PATH itself would give every test devices.
export OPDOCK_TEST_GGML_PATH="$OPDOCK_GPU_TOOLS/llama.cpp/lib"
