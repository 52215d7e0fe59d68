"""The plugin's behaviour when there is no cluster."""

import socket
import subprocess
import sys

import pytest

from opdock import UnavailableError, open_device


def test_listing_and_the_default_device_do_not_import_ray():
    code = """
import sys, opdock
from opdock.cli import devices
devices()
opdock.installed().collect("opdock_commands")
print(opdock.installed().resolve().name, "ray" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "ray: no device: it connects only when" in output
    assert output.split()[-1] == "False"


def test_a_device_needs_the_address_of_a_cluster(refused):
    assert "set RAY_ADDRESS" in refused("conform", "ray")


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:1", "127.0.0.1:65536", ":1"])
def test_an_address_of_another_form_starts_nothing(monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(UnavailableError, match="must be HOST:PORT or auto"):
        open_device("ray")


def test_an_address_where_nothing_listens_is_refused_at_once(monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", "{}:{}".format(*reserved.getsockname()))
        with pytest.raises(UnavailableError, match=r"no Ray cluster answers at 127\.0\.0\.1"):
            open_device("ray")
