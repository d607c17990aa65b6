"""ONNX models as modules. Only this package imports `onnx`, which is optional."""

from dnnc.errors import Error


class _MissingExtra(Error, ImportError):
    pass


try:
    import onnx  # noqa: F401
except ImportError as error:
    raise _MissingExtra(f"ONNX models need dnnc's `onnx` extra, as in pip install '.[onnx]' ({error})") from None
