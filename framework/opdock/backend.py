"""The backend interface: all that a plugin implements, all that it is given, and some helpers."""

from opdock.arena import Arena
from opdock.bodies_first import BodiesFirst
from opdock.c_interface.backend import LibraryBackend
from opdock.dataflow import Dataflow, Value, dataflows
from opdock.disk_cache import DiskCache
from opdock.dtypes import Array, Bytes
from opdock.fusions import HeadChain, HeadChains, Projection, Projections, fusions
from opdock.host import host_cpus, host_memory
from opdock.interface import (
    INTERFACE,
    Backend,
    Buffer,
    Declined,
    Device,
    DeviceInfo,
    Fence,
    Finished,
    Options,
    Program,
    Purpose,
    Region,
    Supported,
    TimedProgram,
    Timing,
)
from opdock.precision import Approximation, Precision
from opdock.ready_made import (
    CallList,
    MappedBuffer,
    NumpyBuffer,
    SingleDeviceBackend,
    TimedCallList,
)
from opdock.steps import Packing, Step, View, barriers
from opdock.tuning import Tuner

__all__ = [
    "INTERFACE",
    "Approximation",
    "Arena",
    "Array",
    "Backend",
    "BodiesFirst",
    "Buffer",
    "Bytes",
    "CallList",
    "Dataflow",
    "Declined",
    "Device",
    "DeviceInfo",
    "DiskCache",
    "Fence",
    "Finished",
    "HeadChain",
    "HeadChains",
    "LibraryBackend",
    "MappedBuffer",
    "NumpyBuffer",
    "Options",
    "Packing",
    "Precision",
    "Program",
    "Projection",
    "Projections",
    "Purpose",
    "Region",
    "SingleDeviceBackend",
    "Step",
    "Supported",
    "TimedCallList",
    "TimedProgram",
    "Timing",
    "Tuner",
    "Value",
    "View",
    "barriers",
    "dataflows",
    "fusions",
    "host_cpus",
    "host_memory",
]
