"""The ways in which loading or running a model fails, told apart by what to do next."""


class LoadError(Exception):
    """The model cannot be loaded. The text is for the operator, and names the cause."""


class DeviceError(Exception):
    """The device cannot be used. The text is for the operator, and says what it lacks."""
