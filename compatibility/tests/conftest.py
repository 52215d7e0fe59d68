import pytest
from compatibility import release


@pytest.fixture(scope="session")
def released(lacking, tmp_path_factory):
    """A folder with the release's sources and docs."""
    if (archive := release.archive()) is None:
        lacking(release.MISSING)
    archive.extractall(folder := tmp_path_factory.mktemp("release"))
    return folder
