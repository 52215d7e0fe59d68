# Sourced by .ci/run. It installs Oclgrind and PoCL for plugins/opencl/tests.

opencl_packages=()
command -v oclgrind >/dev/null || opencl_packages+=(oclgrind)

# Only conda-forge's PoCL has subgroups. Oclgrind covers the kernels without them.
if command -v micromamba >/dev/null; then
  pocl="${OPDOCK_GPU_TOOLS:-$PWD/build/gpu-tools}/pocl"
  if [ ! -e "$pocl/etc/OpenCL/vendors/pocl.icd" ]; then
    micromamba create --quiet --yes -c conda-forge 'pocl-cpu=7' --prefix "$pocl"
  fi
  export OCL_ICD_VENDORS="$pocl/etc/OpenCL/vendors"
elif [ ! -e /etc/OpenCL/vendors/pocl.icd ]; then
  opencl_packages+=(pocl-opencl-icd)
fi

if [ "${#opencl_packages[@]}" -gt 0 ]; then
  apt-get update
  apt-get install -y "${opencl_packages[@]}"
fi

# The tests run side by side, so a second thread would only spin. The variable has two names.
export POCL_CPU_MAX_CU_COUNT=1 POCL_MAX_PTHREAD_COUNT=1
