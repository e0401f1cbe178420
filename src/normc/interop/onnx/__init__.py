"""Read and write ONNX. `normc.onnx` has the public names."""

from normc_ir.core.errors import import_extra

import_extra("onnx", "normc.onnx")
