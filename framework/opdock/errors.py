"""Every error that opdock raises on purpose. The CLI prints these as one message."""


class OpdockError(Exception):
    """The base of all of opdock's errors."""


class InputError(OpdockError, ValueError):
    """A name, file or argument from the user is wrong."""


class GraphError(OpdockError, ValueError):
    """A graph is malformed, or no device can run one of its ops."""


class UnavailableError(OpdockError):
    """A backend has no device to offer. The message says what is missing."""


class NotConfiguredError(UnavailableError):
    """Since 1.1. A backend has no device until the user sets it up, so that draws no warning."""


class DeviceError(OpdockError):
    """A device failed to do what it had accepted."""


class OutOfMemoryError(DeviceError):
    """Something does not fit a device's memory or its largest buffer."""


class DeviceLostError(DeviceError):
    """A device is gone, and its buffers with it."""


class DeviceTimeoutError(DeviceError, TimeoutError):
    """A wait ran out of time. The run is still pending, and can be waited for again."""


class ConformanceWarning(UserWarning):
    """A device that did not pass its checks was named, or was passed over as the default."""


class FallbackWarning(UserWarning):
    """An op left its preferred device, or a weight was converted to a wider type."""


def describe(error: BaseException) -> str:
    """Its message, after its type unless it is one of opdock's own."""
    return str(error) if isinstance(error, OpdockError) else f"{type(error).__name__}: {error}"
