"""Export to ONNX. The `onnx` package is imported only when a file is written."""

from .model import ExportError, export_onnx

__all__ = ["ExportError", "export_onnx"]
