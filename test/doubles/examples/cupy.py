"""As much of CuPy as the example uses, in host memory."""

from types import SimpleNamespace

from numpy import arange, empty_like, int64

__all__ = ["arange", "cuda", "empty_like", "int64"]

cuda = SimpleNamespace(
    Device=lambda ordinal: SimpleNamespace(use=lambda: None),
    runtime=SimpleNamespace(getDeviceCount=lambda: 1),
)
