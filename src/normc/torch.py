"""Any program as a differentiable function of CPU tensors."""

from normc.interop.torch.function import function

__all__ = ["function"]
