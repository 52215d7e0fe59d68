"""The plugin's entry point. Every command imports it, so Ray is imported only on first use."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from opdock import UnavailableError, format_bytes, hookimpl
from opdock.backend import Backend, Device, DeviceInfo, Options


class RayBackend(Backend):
    name = "ray"
    interface = (1, 1)

    def devices(self) -> Sequence[DeviceInfo]:
        _unlisted()

    def open(self, index: int, options: Options) -> Device:
        _unlisted()

    def connect(self, address: str, options: Options) -> Device:
        from opdock_ray import cluster
        from opdock_ray.device import RemoteDevice

        node, _, device = address.partition("/")
        return RemoteDevice(cluster.find(node or "0"), device or None, options.threads)


def _unlisted() -> NoReturn:
    raise UnavailableError(
        "it connects only when a device such as ray:0 is named; `opdock ray-devices` lists them"
    )


def ray_devices() -> None:
    """List the nodes and devices of the Ray cluster at RAY_ADDRESS."""
    from contextlib import closing

    from opdock import OpdockError
    from opdock_ray import cluster
    from opdock_ray.link import Link

    for node in cluster.nodes():
        print(f"{node.name}: {node.host} ({node.address})")
        try:
            with closing(Link(node)) as link:
                infos: list[DeviceInfo] = link.call("devices")
        except OpdockError as error:
            print(f"  no device: {error}")
            continue
        for info in infos:
            free, total = format_bytes(info.free_memory), format_bytes(info.total_memory)
            print(f"  {node.name}/{info.name}: {info.description}, {free} of {total} free")


@hookimpl
def opdock_backends() -> list[Backend]:
    return [RayBackend()]


@hookimpl
def opdock_commands() -> list[Callable[..., None]]:
    return [ray_devices]
