# Sourced by .ci/run once .venv exists. It installs what plugins/simt/tests/emulated needs: each
# build of CuPy in a folder of its own, since no two can share an environment, and the compilers.

export OPDOCK_GPU_TOOLS="${OPDOCK_GPU_TOOLS:-$PWD/build/gpu-tools}"

# Runs a command that fills the folder $1, unless the same command already has.
gpu_tool() {
  local folder="$OPDOCK_GPU_TOOLS/$1"
  shift
  if [ "$(cat "$folder.done" 2>/dev/null)" != "$*" ]; then
    rm -rf "$folder" "$folder.done"
    mkdir -p "$OPDOCK_GPU_TOOLS"
    "$@" "$folder"
    echo "$*" >"$folder.done"
  fi
}

gpu_wheels() {
  gpu_tool "$1" .venv/bin/pip install --quiet --no-deps --no-compile "${@:2}" --target
}

gpu_wheels cupy-cuda12 'cupy-cuda12x~=14.2.0' 'cuda-pathfinder==1.*'
gpu_wheels cupy-cuda13 'cupy-cuda13x~=14.2.0' 'cuda-pathfinder==1.*'
gpu_wheels cupy-rocm7 'cupy-rocm-7-0~=14.2.0'
gpu_wheels nvrtc12 'nvidia-cuda-nvrtc-cu12==12.9.*'
gpu_wheels nvrtc13 'nvidia-cuda-nvrtc==13.*'
gpu_tool hiprtc micromamba create --quiet --yes -c conda-forge 'hip-runtime-amd=6.3' --prefix
