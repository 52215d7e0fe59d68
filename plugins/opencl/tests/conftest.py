import pytest

from opdock import InputError, UnavailableError, installed


@pytest.fixture(scope="session")
def opencl(lacking):
    """The first device's description."""
    try:
        return installed().resolve("opencl")
    except (InputError, UnavailableError) as error:
        lacking(str(error))
