import os

import pytest

from opdock import InputError, UnavailableError, installed


@pytest.fixture(scope="session")
def lacking():
    """Skips a test for want of a tool. CI must not pass that way."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def opencl(lacking):
    """The first device's description."""
    try:
        return installed().resolve("opencl")
    except (InputError, UnavailableError) as error:
        lacking(str(error))
