"""The pointwise layers on Triton."""

from picp_fast.ops.pointwise.triton.affine import affine as linear
from picp_fast.ops.pointwise.triton.gradients import linear_gradients, residual_backward
from picp_fast.ops.pointwise.triton.head import mlp, mlp_backward

__all__ = ["linear", "linear_gradients", "mlp", "mlp_backward", "residual_backward"]
