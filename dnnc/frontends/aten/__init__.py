"""ATen ops as dnnc's. Each rule takes the op's own arguments, and gives PyTorch's answer where definitions differ."""

from dnnc.frontends.aten import attention, elementwise, interpolation, lookups, norms, reductions, views, windows  # noqa: F401
from dnnc.frontends.aten.table import RULES, WHOLE, Rule

__all__ = ["RULES", "WHOLE", "Rule"]
