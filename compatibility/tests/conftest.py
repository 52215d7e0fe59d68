import pytest
from compatibility import release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the release's sources and docs. No install can give a copy its history."""
    if (archive := release.archive()) is None:
        pytest.skip(release.MISSING)
    archive.extractall(folder := tmp_path_factory.mktemp("release"))
    return folder
