import pytest

from opdock_cpu import native


@pytest.fixture(params=["avx2", "portable"])
def isa(request, monkeypatch, needs_cpu):
    """Makes `cpu` use each of its builds in turn."""
    if request.param not in native.instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv(native.ISA_VARIABLE, request.param)
    return request.param
