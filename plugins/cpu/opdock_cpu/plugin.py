"""The plugin's entry point."""

from dataclasses import replace
from pathlib import Path

from opdock import hookimpl
from opdock.backend import Backend, Device, LibraryBackend, Options, SingleDeviceBackend
from opdock_cpu import host, native
from opdock_cpu.reference import ReferenceDevice


class ReferenceBackend(SingleDeviceBackend):
    name = "reference"
    interface = (1, 1)

    def device(self, options: Options) -> Device:
        return ReferenceDevice()


class CpuBackend(LibraryBackend):
    name = "cpu"

    @property
    def library(self) -> Path:
        return native.library()

    def open(self, index: int, options: Options) -> Device:
        return super().open(index, replace(options, threads=options.threads or host.cores()))


@hookimpl
def opdock_backends() -> list[Backend]:
    return [CpuBackend(), ReferenceBackend()]
