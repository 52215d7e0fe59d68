"""The host code of the CUDA and HIP plugins. Only `backend` can be imported without CuPy.

It calls CuPy's thin bindings of the vendor's libraries, and uses none of its arrays or pools.
"""
