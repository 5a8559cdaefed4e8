"""A stack of convolutions, one layer at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from tchebisr.ops._common import compat
from tchebisr.ops._common.tensors import ceil_div

# kGroupSize, kMinWinogradChannels and NarrowLayer::kMaxOutputs of csrc/cpu/conv_stack.
_CHANNEL_GROUP_SIZE = 16
_MIN_WINOGRAD_CHANNELS = 6
_MAX_NARROW_OUTPUTS = 4

type LayerFunction = Callable[[Tensor, Tensor, Tensor | None, float], Tensor]
"""(x, weight, bias, negative_slope): an unpadded convolution followed by a leaky ReLU."""


class ConvStackParams(NamedTuple):
    """The struct of csrc/cpu/conv_stack/api.h. `biases` is empty or has one per layer."""

    weights: list[Tensor]
    biases: list[Tensor]
    negative_slope: float
    last_negative_slope: float


def run_plain_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float, padding: int = 0
) -> Tensor:
    """A `LayerFunction` in standard operators, computed in the dtype of `x`."""
    bias = None if bias is None else bias.to(x.dtype)
    x = F.conv2d(x, weight.to(x.dtype), bias, padding=padding)
    return x if negative_slope == 1 else F.leaky_relu(x, negative_slope)


def backpropagate_activation(grad: Tensor, output: Tensor, negative_slope: float) -> Tensor:
    """Return the gradient of a leaky ReLU's input, given that of its `output`."""
    return grad if negative_slope == 1 else compat.leaky_relu_backward(grad, output, negative_slope)


def run_layers(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    negative_slope: float,
    run_layer: LayerFunction,
) -> Tensor:
    """Apply every layer, with no activation after the last. `biases` may be empty."""
    for index, weight in enumerate(weights):
        is_last = index + 1 == len(weights)
        x = run_layer(
            x, weight, biases[index] if biases else None, 1.0 if is_last else negative_slope
        )
    return x


def prefers_channels_last(weights: Sequence[Tensor]) -> bool:
    """Whether the CPU's channels-last kernels cost less than its planar ones for these layers."""
    channels_last_cost = sum(_estimate_channels_last_cost(*weight.shape[:3]) for weight in weights)
    return channels_last_cost < sum(weight.numel() for weight in weights)


def _estimate_channels_last_cost(output_channels: int, input_channels: int, size: int) -> int:
    """In multiply-adds per pixel. Channels are padded to groups, and Winograd costs a third."""
    padded_pair_count = _pad_channels(output_channels) * _pad_channels(input_channels)
    if uses_winograd(input_channels, size):
        return 3 * padded_pair_count
    if input_channels >= _CHANNEL_GROUP_SIZE:
        if size == 5 and output_channels >= _CHANNEL_GROUP_SIZE:
            return 4 * 3 * padded_pair_count  # as four 3x3 layers
        if output_channels <= _MAX_NARROW_OUTPUTS:
            return 2 * output_channels * _pad_channels(input_channels) * size**2  # bound by loads
    return _pad_channels(output_channels) * input_channels * size**2


def uses_winograd(input_channels: int, kernel_size: int) -> bool:
    """Whether the CPU's channels-last kernels run a layer and both gradients by Winograd."""
    return kernel_size == 3 and input_channels >= _MIN_WINOGRAD_CHANNELS


def _pad_channels(channels: int) -> int:
    return ceil_div(channels, _CHANNEL_GROUP_SIZE) * _CHANNEL_GROUP_SIZE
