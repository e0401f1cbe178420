"""Run programs on torch tensors. `normc.torch` has the public name."""

from normc_ir.core.errors import import_extra

import_extra("torch", "normc.torch")
