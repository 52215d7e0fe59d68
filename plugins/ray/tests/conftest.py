import importlib.util
import os
from pathlib import Path

import pytest
from plugins.ray import loopback

from opdock import installed

os.environ.update(loopback.QUIET)  # Before anything imports Ray.
os.environ.pop("RAY_ADDRESS", None)  # No test may join the user's own cluster.


@pytest.fixture(scope="session", autouse=True)
def _needs_plugin(lacking):
    if "ray" not in installed().plugins:
        lacking("opdock-ray is not installed")
    if importlib.util.find_spec("ray") is None:
        lacking("Ray is not installed")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two nodes with the device `moody`. It fails if any of its processes left the loopback."""
    folder = tmp_path_factory.mktemp("workers")
    (info := folder / "opdock_moody-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: opdock-moody\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[opdock]\nmoody = opdock_moody\n")
    (strays := folder / "strays").touch()
    path = os.pathsep.join(map(str, (folder, Path(__file__).with_name("workers"))))
    with (
        # Ray would lower its workers' priority, and the tests beside these would then starve them.
        loopback.cluster(
            PYTHONPATH=path, OPDOCK_TEST_STRAYS=str(strays), RAY_worker_niceness="0"
        ) as variables,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        yield
        import ray

        ray.shutdown()
    assert not strays.read_text()


@pytest.fixture
def trips(monkeypatch):
    """Grows by one for each call to a worker, as Ray sees it."""
    from ray.actor import ActorMethod

    calls, remote = [], ActorMethod.remote

    def counted(method, *arguments):
        calls.append((method._actor, *arguments))
        return remote(method, *arguments)

    monkeypatch.setattr(ActorMethod, "remote", counted)
    return calls
