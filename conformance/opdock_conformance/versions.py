"""The check that every reader of a stored file starts with."""


def check_version(found: object, newest: int) -> None:
    """Raise a `ValueError` unless this release reads files of the version `found`."""
    if type(found) is not int or found < 1:
        raise ValueError(f"it must state its version, a whole number such as {newest}")
    if found > newest:
        raise ValueError(f"it is of version {found}, and this opdock reads up to {newest}: upgrade")
