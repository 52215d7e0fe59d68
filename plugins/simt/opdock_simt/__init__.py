"""The kernels and launch planning that CUDA, HIP and OpenCL share. Private to those plugins."""
