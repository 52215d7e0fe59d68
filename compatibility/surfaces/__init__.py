"""Each describes, from the installed code, one file of the snapshot."""

from collections.abc import Callable

from compatibility.outline import Outline
from compatibility.surfaces import commands, op_set, python, server, suite

SURFACES: dict[str, Callable[[], Outline]] = {
    "python": python.describe,
    "ops": op_set.describe,
    "commands": commands.describe,
    "server": server.describe,
    "suite": suite.describe,
}
