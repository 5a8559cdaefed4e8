"""A stack of unpadded convolutions with leaky ReLUs between them.

Without derivatives the stack is one fused op. With them it runs as one `conv_layer` op per layer,
which keeps its result channels-last for the backward pass.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tchebisr.ops import backends, conv
from tchebisr.ops._common import checks
from tchebisr.ops._common.conv_stack import (
    backpropagate_activation,
    prefers_channels_last,
    run_layers,
    run_plain_layer,
)
from tchebisr.ops._common.exportable import is_exporting_onnx
from tchebisr.ops._common.tensors import get_compute_dtype, to_channels_last
from tchebisr.ops._registration import Arguments, register_op

_OP = "conv_stack"

type Shape = Sequence[int]


def conv_stack(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    negative_slope: float = 0.1,
) -> Tensor:
    """Apply unpadded convolutions in turn, with a leaky ReLU after each but the last.

    Args:
        x: Images, (N, C, H, W).
        weights: One (C_out, C_in, K, K) tensor per layer, as `conv2d` takes it. Layers may differ
            in size and width.
        biases: One (C_out,) tensor or None per layer. The default is no biases.
        negative_slope: The slope of the leaky ReLU below zero: 0 is a ReLU, and 1 no activation.

    Returns:
        A contiguous (N, C_out, H - R, W - R) tensor with the dtype of `x`, where R is the sum of
        K - 1 over the layers.

    Raises:
        TypeError: A tensor is not floating-point, or mixes float64 with another dtype.
        ValueError: The layers' shapes do not chain, or `x` is smaller than their receptive field.
    """
    checks.check_float_tensor(_OP, "x", x, "NCHW")
    weights = list(weights)
    for index, weight in enumerate(weights):
        checks.check_float_tensor(_OP, f"weights[{index}]", weight, "OIKK")
    dense_biases = []
    if biases is not None:
        if len(biases) != len(weights):
            raise ValueError(
                f"{_OP}: biases must have one entry per layer ({len(weights)}), got {len(biases)}"
            )
        for weight, bias in zip(weights, biases, strict=True):
            dense_biases.append(weight.new_zeros(weight.shape[0]) if bias is None else bias)
    if is_exporting_onnx():
        return run_layers(x, weights, dense_biases, negative_slope, run_plain_layer)
    return _stack_op(x, weights, dense_biases, negative_slope)


def conv_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float, padding: int = 0
) -> Tensor:
    """One layer with its leaky ReLU, on `x` with `padding` zeros on each side.

    The result is channels-last, with the dtype of `x`.
    """
    if negative_slope < 0:
        # The backward pass reads the sign of the activation's input from its output.
        return F.leaky_relu(_layer_op(x, weight, bias, 1.0, padding), negative_slope)
    return _layer_op(x, weight, bias, negative_slope, padding)


def correlate_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float, padding: int = 0
) -> Tensor:
    """`conv_layer` on the planar convolution ops, which have a derivative in every mode."""
    size_reduction = weight.shape[2] - 1 - 2 * padding
    size = (x.shape[2] - size_reduction, x.shape[3] - size_reduction)
    if negative_slope < 0:
        return F.leaky_relu(correlate_layer(x, weight, bias, 1.0, padding), negative_slope)
    return conv.correlate(
        x, weight, bias, output_size=size, padding=padding, negative_slope=negative_slope
    )


def _check_stack(x: Tensor, weights: list[Tensor], biases: list[Tensor], padding: int = 0) -> Shape:
    """Check the arguments, and return the shape of the result."""
    checks.check_float_tensor(_OP, "x", x, "NCHW")
    if not weights:
        raise ValueError(f"{_OP}: weights must have at least 1 layer, got none")
    if biases and len(biases) != len(weights):
        raise ValueError(f"{_OP}: biases must have {len(weights)} entries, got {len(biases)}")
    batch_size, channels, height, width = x.shape
    size_reduction = -2 * padding
    for index, weight in enumerate(weights):
        name = f"weights[{index}]"
        size = weight.shape[-1]
        checks.check_compatible_tensor(_OP, name, weight, ("O", channels, size, size), x)
        if 0 in weight.shape:
            raise ValueError(f"{_OP}: {name} must not be empty, got shape {tuple(weight.shape)}")
        channels = weight.shape[0]
        size_reduction += size - 1
        if biases:
            checks.check_compatible_tensor(_OP, f"biases[{index}]", biases[index], (channels,), x)
    if height <= size_reduction or width <= size_reduction:
        raise ValueError(
            f"{_OP}: x must have at least {size_reduction + 1} pixels per dimension, the layers' "
            f"receptive field, got shape {tuple(x.shape)}"
        )
    return batch_size, channels, height - size_reduction, width - size_reduction


def _stack_fake(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], negative_slope: float
) -> Tensor:
    return x.new_empty(_check_stack(x, weights, biases))


def _stack_implementation(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], negative_slope: float
) -> Tensor:
    out = _stack_fake(x, weights, biases, negative_slope)
    if out.numel():
        backends.get_backend(x).conv_stack(x, weights, biases, negative_slope, out)
    return out


def _stack_decomposition(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], negative_slope: float
) -> Tensor:
    _check_stack(x, weights, biases)
    run_layer = conv_layer if x.is_cuda or prefers_channels_last(weights) else correlate_layer
    return run_layers(x, weights, biases, negative_slope, run_layer).contiguous()


def _count_stack_flops(x: Shape, weights: list[Shape], *_: Any, out_shape: Shape) -> int:
    """The count of direct convolutions."""
    batch_size, _channels, height, width = x
    flop_count = 0
    for weight in weights:
        height -= weight[2] - 1
        width -= weight[3] - 1
        flop_count += 2 * batch_size * height * width * math.prod(weight)
    return flop_count


_stack_op = register_op(
    "conv_stack(Tensor x, Tensor[] weights, Tensor[] biases, float negative_slope) -> Tensor",
    _stack_implementation,
    _stack_fake,
    batch_args=(0,),
    decomposition=_stack_decomposition,
    count_flops=_count_stack_flops,
)


def _allocate_channels_last(like: Tensor, shape: Shape) -> Tensor:
    _, channels, height, width = shape
    strides = (height * width * channels, 1, width * channels, channels)
    return like.new_empty_strided(shape, strides)


def _check_padding(padding: int, kernel_size: int) -> None:
    checks.check_int_range("conv_layer", "padding", padding, 0, kernel_size - 1)


def _layer_fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float, padding: int
) -> Tensor:
    shape = _check_stack(x, [weight], [] if bias is None else [bias], padding)
    _check_padding(padding, weight.shape[2])
    return _allocate_channels_last(x, shape)


def _layer_implementation(
    x: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float, padding: int
) -> Tensor:
    out = _layer_fake(x, weight, bias, negative_slope, padding)
    if out.numel():
        backends.get_backend(x).conv_layer(x, weight, bias, negative_slope, padding, out)
    return out


def _setup_layer_context(ctx: Any, inputs: Arguments, output: Tensor) -> None:
    x, weight, _, ctx.negative_slope, ctx.padding = inputs
    # Without an activation the result is not saved, so the caller may modify it in place.
    ctx.save_for_backward(x, weight, None if ctx.negative_slope == 1 else output)


def _layer_backward(ctx: Any, grad: Tensor) -> Arguments:
    x, weight, output = ctx.saved_tensors
    negative_slope = ctx.negative_slope
    grad = to_channels_last(grad)  # once, not in each gradient
    # The activation is piecewise linear, so no derivative flows through `output`.
    output = (grad if output is None else output).detach()
    if grad.is_cuda:
        # One pass serves all three gradients. The CPU kernels apply it as they load.
        grad = backpropagate_activation(grad, output, negative_slope)
        negative_slope = 1.0
    grad_x = grad_weight = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = _input_gradient_op(grad, output, weight, negative_slope, ctx.padding)
    if ctx.needs_input_grad[1]:
        grad_weight = _weight_gradient_op(
            grad, output, x, weight.shape[2], negative_slope, ctx.padding
        )
    if ctx.needs_input_grad[2]:
        grad = backpropagate_activation(grad, output, negative_slope)
        grad_bias = grad.sum((0, 2, 3), dtype=get_compute_dtype(grad.dtype))
    return grad_x, grad_weight, grad_bias, None, None


def _count_layer_flops(output: Shape, weight: Shape) -> int:
    return 2 * math.prod(output) * math.prod(weight[1:])


_layer_op = register_op(
    "conv_layer(Tensor x, Tensor weight, Tensor? bias, float negative_slope, int padding) "
    "-> Tensor",
    _layer_implementation,
    _layer_fake,
    batch_args=(0,),
    decomposition=correlate_layer,
    setup_context=_setup_layer_context,
    backward=_layer_backward,
    count_flops=lambda x, weight, *_, out_shape: _count_layer_flops(out_shape, weight),
)


def _check_gradient(grad: Tensor, output: Tensor) -> None:
    checks.check_float_tensor("conv_layer", "grad", grad, "NCHW")
    checks.check_compatible_tensor("conv_layer", "output", output, grad.shape, grad)


def _get_input_size(grad: Tensor, kernel_size: int, padding: int) -> tuple[int, int]:
    _check_padding(padding, kernel_size)
    size_reduction = kernel_size - 1 - 2 * padding
    return grad.shape[2] + size_reduction, grad.shape[3] + size_reduction


def _input_gradient_fake(
    grad: Tensor, output: Tensor, weight: Tensor, negative_slope: float, padding: int
) -> Tensor:
    _check_gradient(grad, output)
    size = weight.shape[-1]
    checks.check_compatible_tensor(
        "conv_layer", "weight", weight, (grad.shape[1], "I", size, size), grad
    )
    shape = (grad.shape[0], weight.shape[1], *_get_input_size(grad, size, padding))
    return _allocate_channels_last(grad, shape)


def _input_gradient_implementation(
    grad: Tensor, output: Tensor, weight: Tensor, negative_slope: float, padding: int
) -> Tensor:
    out = _input_gradient_fake(grad, output, weight, negative_slope, padding)
    if not (grad.numel() and out.numel()):
        return out.zero_()
    backends.get_backend(grad).conv_layer_input_gradient(
        grad, output, weight, negative_slope, padding, out
    )
    return out


def _input_gradient_decomposition(
    grad: Tensor, output: Tensor, weight: Tensor, negative_slope: float, padding: int
) -> Tensor:
    grad = backpropagate_activation(grad, output, negative_slope)
    size = _get_input_size(grad, weight.shape[2], padding)
    return conv.adjoint(grad, weight, output_size=size, padding=padding)


_input_gradient_op = register_op(
    "conv_layer_input_gradient(Tensor grad, Tensor output, Tensor weight, float negative_slope, "
    "int padding) -> Tensor",
    _input_gradient_implementation,
    _input_gradient_fake,
    batch_args=(0, 1),
    decomposition=_input_gradient_decomposition,
    count_flops=lambda grad, output, weight, *_, out_shape: _count_layer_flops(grad, weight),
)


def _weight_gradient_fake(
    grad: Tensor, output: Tensor, x: Tensor, kernel_size: int, negative_slope: float, padding: int
) -> Tensor:
    _check_gradient(grad, output)
    checks.check_min_int("conv_layer", "kernel_size", kernel_size, 1)
    expected_shape = (grad.shape[0], "I", *_get_input_size(grad, kernel_size, padding))
    checks.check_compatible_tensor("conv_layer", "x", x, expected_shape, grad)
    shape = (grad.shape[1], x.shape[1], kernel_size, kernel_size)
    return x.new_empty(shape, dtype=get_compute_dtype(x.dtype))


def _weight_gradient_implementation(
    grad: Tensor, output: Tensor, x: Tensor, kernel_size: int, negative_slope: float, padding: int
) -> Tensor:
    out = _weight_gradient_fake(grad, output, x, kernel_size, negative_slope, padding)
    if not (grad.numel() and out.numel()):
        return out.zero_()
    backends.get_backend(grad).conv_layer_weight_gradient(
        grad, output, x, negative_slope, padding, out
    )
    return out


def _weight_gradient_decomposition(
    grad: Tensor, output: Tensor, x: Tensor, kernel_size: int, negative_slope: float, padding: int
) -> Tensor:
    grad = backpropagate_activation(grad, output, negative_slope)
    return conv.weight_gradient(x, grad, kernel_size=kernel_size, padding=padding)


_weight_gradient_op = register_op(
    "conv_layer_weight_gradient(Tensor grad, Tensor output, Tensor x, int kernel_size, "
    "float negative_slope, int padding) -> Tensor",
    _weight_gradient_implementation,
    _weight_gradient_fake,
    decomposition=_weight_gradient_decomposition,
    count_flops=lambda grad, *_, out_shape: _count_layer_flops(grad, out_shape),
)
