"""Joins the cluster that the user named, and numbers its nodes. It never starts one."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import threading
from dataclasses import dataclass
from typing import Any

from opdock import InputError, UnavailableError

_CONNECT_SECONDS = 5
_HEAD = "node:__internal_head__"

FORKED = (
    "Ray was joined before this process was forked, and works only in the parent; "
    "use multiprocessing's spawn method"
)

_join_lock = threading.Lock()
_joined_pid: int | None = None
"""The id of the process that joined the cluster."""


@dataclass(frozen=True)
class Node:
    name: str
    """The start of its devices' names, such as `ray:1`."""
    id: str
    host: str
    address: str
    local: bool
    """Whether this process runs on that node."""


def nodes() -> list[Node]:
    """The live nodes: the head, and then the others by address."""
    if is_forked():
        raise UnavailableError(FORKED)
    with _join_lock:
        _join()
    import ray

    def order(node: dict[str, Any]) -> tuple[bool, bytes, str]:
        address = node["NodeManagerAddress"].encode()
        with contextlib.suppress(ValueError):
            address = ipaddress.ip_address(address.decode()).packed
        return _HEAD not in node["Resources"], address, node["NodeID"]

    own = ray.get_runtime_context().get_node_id()
    live = sorted((node for node in ray.nodes() if node["Alive"]), key=order)
    return [
        Node(
            name=f"ray:{index}",
            id=node["NodeID"],
            host=node["NodeManagerHostname"],
            address=node["NodeManagerAddress"],
            local=node["NodeID"] == own,
        )
        for index, node in enumerate(live)
    ]


def find(which: str) -> Node:
    """The node with this number, or else the only one with this host name or address."""
    live = nodes()
    found = [node for node in live if node.name == f"ray:{which}"]
    found = found or [node for node in live if which in (node.host, node.address)]
    if len(found) != 1:
        known = ", ".join(f"{node.name} ({node.host}, {node.address})" for node in live)
        what = "several nodes" if found else "no node"
        raise InputError(f"the cluster has {what} {which!r}; its nodes are {known}")
    return found[0]


def is_forked() -> bool:
    """Whether this is a forked child, which has its parent's sockets but none of Ray's threads."""
    return _joined_pid not in (None, os.getpid())


def _join() -> None:
    global _joined_pid
    import ray

    if ray.is_initialized():
        _joined_pid = os.getpid()
        return
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        raise UnavailableError(
            "set RAY_ADDRESS to the cluster's HOST:PORT, or to auto for the one on this machine"
        )
    if address != "auto":
        _check_reachable(address)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        _joined_pid = os.getpid()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        _joined_pid = None
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise UnavailableError(
            f"cannot join the Ray cluster at {address}: {error}{cause}"
        ) from error
    finally:
        # Ray installs its own handler for SIGTERM, but that signal is the program's to handle.
        if signal.getsignal(signal.SIGTERM) is not on_terminate:
            signal.signal(signal.SIGTERM, on_terminate)


def _check_reachable(address: str) -> None:
    """Fail at once if nothing listens at the address, which Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >= 1 << 16:
        raise InputError(f"RAY_ADDRESS must be HOST:PORT or auto, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"no Ray cluster answers at {address}: {error}") from error
