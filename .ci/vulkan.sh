# Sourced by .ci/run. It installs two versions of lavapipe, their validation layers, and glslang.

apt_install libvulkan1 mesa-vulkan-drivers vulkan-validationlayers
tool vulkan micromamba create --quiet --yes -c conda-forge \
  'mesa-lavapipe=26' vulkan-validation-layers 'glslang=16.6' --prefix

export OPDOCK_VULKAN_VALIDATE=1
export VK_ICD_FILENAMES="/usr/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
export OPDOCK_TEST_NEWER_LAVAPIPE="$OPDOCK_GPU_TOOLS/vulkan"
export PATH="$PATH:$OPDOCK_GPU_TOOLS/vulkan/bin"
