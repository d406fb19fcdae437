"""Export to ONNX. The `onnx` package is imported only when a file is written."""

from .graphs import ExportError
from .model import export_onnx

__all__ = ["ExportError", "export_onnx"]
