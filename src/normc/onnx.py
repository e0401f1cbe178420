"""Load graphs from ONNX models, find the norms in whole models, and export graphs."""

from normc.interop.onnx.exporting import export
from normc.interop.onnx.finding import Norm, find_norms
from normc.interop.onnx.loading import OnnxError, load

__all__ = ["Norm", "OnnxError", "export", "find_norms", "load"]
