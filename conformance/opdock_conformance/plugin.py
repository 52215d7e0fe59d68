"""The plugin's entry point."""

from collections.abc import Callable, Sequence

from opdock import Verdict, hookimpl
from opdock.backend import Step


@hookimpl
def opdock_commands() -> list[Callable[..., None]]:
    from opdock_conformance import commands, file_commands

    return [
        commands.conform,
        commands.replay,
        file_commands.check_report,
        file_commands.compare_reports,
        file_commands.export,
        commands.new_backend,
    ]


@hookimpl
def opdock_first_check(device: str) -> Verdict:
    from opdock_conformance.automatic import check_first_use

    return check_first_use(device)


@hookimpl
def opdock_check_workload(device: str, name: str, samples: Sequence[Sequence[Step]]) -> Verdict:
    from opdock_conformance.automatic import check_workload

    return check_workload(device, name, samples)
