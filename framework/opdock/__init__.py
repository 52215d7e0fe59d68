"""opdock's core. Only the names here are public, with those of the four modules among them."""

from opdock import backend, dtypes, ops, simulated
from opdock.dtypes import DType
from opdock.errors import (
    ConformanceWarning,
    DeviceError,
    DeviceLostError,
    DeviceTimeoutError,
    FallbackWarning,
    GraphError,
    InputError,
    NotConfiguredError,
    OpdockError,
    OutOfMemoryError,
    UnavailableError,
)
from opdock.graph import Graph, Node
from opdock.hooks import hookimpl
from opdock.profiling.profile import Profile
from opdock.profiling.spans import MissingKernel, ProfileSpan, Section
from opdock.registry import Listing, Registry, installed, open_device
from opdock.scheduling.lowering import Note
from opdock.scheduling.plan import Plan
from opdock.scheduling.runs import Run
from opdock.scheduling.schedule import Schedule
from opdock.scheduling.scheduler import Scheduler
from opdock.splitting.base import Split
from opdock.splitting.pipeline import Pipeline
from opdock.splitting.tensor_parallel import TensorParallel
from opdock.storage import State, Storage, Weight
from opdock.tensor import Tensor
from opdock.units import format_bytes
from opdock.verdicts import Verdict
from opdock.workload import Placeholder, Workload

__all__ = [
    "ConformanceWarning",
    "DType",
    "DeviceError",
    "DeviceLostError",
    "DeviceTimeoutError",
    "FallbackWarning",
    "Graph",
    "GraphError",
    "InputError",
    "Listing",
    "MissingKernel",
    "Node",
    "NotConfiguredError",
    "Note",
    "OpdockError",
    "OutOfMemoryError",
    "Pipeline",
    "Placeholder",
    "Plan",
    "Profile",
    "ProfileSpan",
    "Registry",
    "Run",
    "Schedule",
    "Scheduler",
    "Section",
    "Split",
    "State",
    "Storage",
    "Tensor",
    "TensorParallel",
    "UnavailableError",
    "Verdict",
    "Weight",
    "Workload",
    "backend",
    "dtypes",
    "format_bytes",
    "hookimpl",
    "installed",
    "open_device",
    "ops",
    "simulated",
]
