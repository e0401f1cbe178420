"""Load graphs from ONNX models, find the norms in whole models, and export graphs."""

from normc_ir.errors import import_extra

import_extra("onnx", "normc.onnx")

from normc.onnx.exporting import export  # noqa: E402
from normc.onnx.finding import Norm, find_norms  # noqa: E402
from normc.onnx.loading import OnnxError, load  # noqa: E402

__all__ = ["Norm", "OnnxError", "export", "find_norms", "load"]
