"""Load graphs from ONNX models, find the norms in whole models, and export graphs."""

from normc.interop.onnx.exporting import export
from normc.interop.onnx.finding import Norm, UnreadableNormWarning, find_norms
from normc.interop.onnx.loading import load
from normc.interop.onnx.reading import OnnxError

__all__ = ["Norm", "OnnxError", "UnreadableNormWarning", "export", "find_norms", "load"]
