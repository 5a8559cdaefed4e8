"""conv_stack and its gradients on torch's channels-last convolutions: cuDNN on a GPU."""

import torch
from torch import Tensor
from torch.nn import grad as conv_gradients

from tchebisr.ops._common.conv_stack import backpropagate_activation, run_layers, run_plain_layer
from tchebisr.ops._common.tensors import full_precision, get_compute_dtype


def _to_operand(x: Tensor) -> Tensor:
    """Float16 and bfloat16 stay on a GPU, whose tensor cores accumulate them in float32."""
    dtype = x.dtype if x.is_cuda else get_compute_dtype(x.dtype)
    return x.to(dtype, memory_format=torch.channels_last)


def run_channels_last_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float
) -> Tensor:
    """A `LayerFunction`. The caller enters `full_precision`."""
    return run_plain_layer(_to_operand(x), weight, bias, negative_slope)


def conv_stack(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], negative_slope: float, out: Tensor
) -> None:
    with full_precision(x):
        out.copy_(run_layers(x, weights, biases, negative_slope, run_channels_last_layer))


def conv_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float, padding: int, out: Tensor
) -> None:
    with full_precision(x):
        out.copy_(run_plain_layer(_to_operand(x), weight, bias, negative_slope, padding))


def conv_layer_input_gradient(
    grad: Tensor, output: Tensor, weight: Tensor, negative_slope: float, padding: int, out: Tensor
) -> None:
    grad = _to_operand(backpropagate_activation(grad, output, negative_slope))
    with full_precision(grad):
        out.copy_(torch.conv_transpose2d(grad, weight.to(grad.dtype), padding=padding))


def conv_layer_weight_gradient(
    grad: Tensor, output: Tensor, x: Tensor, negative_slope: float, padding: int, out: Tensor
) -> None:
    grad = _to_operand(backpropagate_activation(grad, output, negative_slope))
    with full_precision(grad):
        out.copy_(conv_gradients.conv2d_weight(_to_operand(x), out.shape, grad, padding=padding))
