"""Stand-ins for CuPy's arrays and functions. Each operation first lets the calling thread's stream catch up."""

from types import SimpleNamespace

import numpy as np


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    __cuda_array_interface__ = None

    def __init__(self, device, host, owner=None):
        self.device, self.host, self.owner = device, host, owner

    def __getattr__(self, name):
        if name in ("dtype", "shape", "ndim", "size", "nbytes", "itemsize"):
            return getattr(self.host, name)
        if name in ("view", "reshape", "ravel"):
            return lambda *arguments: DeviceArray(self.device, getattr(self.host, name)(*arguments), self.owner)
        if name == "astype":
            return lambda dtype: on_stream(self.device, np.ndarray.astype)(self, dtype)
        raise AttributeError(name)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host.ctypes.data)

    def __len__(self):
        return len(self.host)

    def __getitem__(self, key):
        return DeviceArray(self.device, self.host[key], self.owner)

    def __setitem__(self, key, value):
        on_stream(self.device, np.ndarray.__setitem__)(self, key, value)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return on_stream(self.device, getattr(ufunc, method))(*inputs, **options)

    def __array__(self, *arguments, **options):
        raise TypeError("device memory was read on the host")

    def __dlpack__(self, *, stream=None, **options):
        assert stream == -1, "CuPy would order against the caller's stream, not the one that filled the array"
        return self  # in place of a capsule

    def __dlpack_device__(self):
        return 2, self.device.id


class Functions:
    """The `xp` module."""

    def __init__(self, device):
        self._device = device

    def __getattr__(self, name):
        import cupy

        assert hasattr(cupy, name), f"CuPy has no {name}"
        return on_stream(self._device, getattr(np, name))


def on_stream(device, function):
    def run(*arguments, **options):
        assert not any(isinstance(value, np.ndarray) and value.ndim for value in arguments), "CuPy refuses host arrays"
        device.drain(device.current_stream)
        result = function(*(value.host if isinstance(value, DeviceArray) else value for value in arguments), **options)
        return DeviceArray(device, result) if isinstance(result, np.ndarray) else result

    return run
