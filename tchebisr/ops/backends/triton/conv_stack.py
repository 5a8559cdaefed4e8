"""`conv_stack`: runs of narrow 3x3 layers on conv_stack_layer.py, and other layers on conv.py.

Layout: a run packs its weights, converts its input to the layout of conv_stack_layout.py, and
converts its result back. The single layers that autograd records are in channels_last.py.

Bound: that of conv_stack_layer.py. Packing is bound by launch overhead.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tchebisr.ops.backends.triton.common import LaunchConfig, get_block_size, launch
from tchebisr.ops.backends.triton.conv import correlate
from tchebisr.ops.backends.triton.conv_stack_layer import (
    MAX_CHANNELS,
    get_padded_channel_count,
    pack_layer_tap,
    run_layers,
)
from tchebisr.ops.backends.triton.conv_stack_layout import ActivationLayout, convert_layout


class _Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    negative_slope: float


@triton.jit
def _pack_layers_kernel(
    packed_weight_ptr: tl.tensor,
    packed_bias_ptr: tl.tensor,
    weight_ptrs: tl.tuple,
    bias_ptrs: tl.tuple,
    CHANNEL_COUNTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    pack_layer_tap(packed_weight_ptr, weight_ptrs, index, CHANNEL_COUNTS, CHANNELS)
    if packed_bias_ptr is not None:
        outputs = tl.arange(0, CHANNELS)
        for layer in tl.static_range(len(bias_ptrs)):
            if index == 9 * layer:
                mask = outputs < CHANNEL_COUNTS[layer + 1]
                bias = tl.load(bias_ptrs[layer] + outputs, mask=mask, other=0.0)
                tl.store(packed_bias_ptr + layer * CHANNELS + outputs, bias)


def _is_fusable(layer: _Layer) -> bool:
    out_channels, in_channels, kernel_size, _ = layer.weight.shape
    return kernel_size == 3 and max(out_channels, in_channels) <= MAX_CHANNELS


def _allocate_output(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    reduction = sum([weight.shape[2] - 1 for weight in weights])
    batch_size, _, height, width = x.shape
    return x.new_empty((batch_size, len(weights[-1]), height - reduction, width - reduction))


def _run_fused_layers(x: Tensor, layers: Sequence[_Layer], out: Tensor | None) -> Tensor:
    weights = tuple([layer.weight.contiguous() for layer in layers])
    biases = tuple([layer.bias.contiguous() for layer in layers if layer.bias is not None])
    image_count, in_channels, height, width = x.shape
    channels = get_block_size(in_channels, get_padded_channel_count(weights))
    packed_weight = x.new_empty((len(layers), channels, 9, channels))
    packed_bias = x.new_empty((len(layers), channels), dtype=torch.float32) if biases else None
    launch(
        _pack_layers_kernel,
        9 * len(layers),
        LaunchConfig(block_size=channels * channels),
        packed_weight_ptr=packed_weight,
        packed_bias_ptr=packed_bias,
        weight_ptrs=weights,
        bias_ptrs=biases or None,
        CHANNEL_COUNTS=(in_channels, *map(len, weights)),
        CHANNELS=channels,
    )
    layout = ActivationLayout(image_count, height, width, channels, x.dtype)
    buffer = layout.allocate_buffer(x)
    convert_layout(x, buffer, layout, to_buffer=True)
    negative_slopes = [layer.negative_slope for layer in layers]
    buffer = run_layers(buffer, layout, packed_weight, packed_bias, negative_slopes)
    out = _allocate_output(x, weights) if out is None else out
    convert_layout(out, buffer, layout, to_buffer=False)
    return out


def run_planar_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float, out: Tensor | None = None
) -> Tensor:
    """A `LayerFunction` for any shape, with a contiguous result."""
    out = _allocate_output(x, [weight]) if out is None else out
    correlate(x, weight, bias, stride=1, padding=0, negative_slope=negative_slope, out=out)
    return out


def conv_stack(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], negative_slope: float, out: Tensor
) -> None:
    negative_slopes = [negative_slope] * (len(weights) - 1) + [1.0]
    layers = list(map(_Layer, weights, biases or itertools.repeat(None), negative_slopes))
    runs: list[list[_Layer]] = []
    for is_fusable, group in itertools.groupby(layers, _is_fusable):
        members = list(group)
        runs += [members] if is_fusable else [[layer] for layer in members]
    for run in runs:
        destination = out if run is runs[-1] else None
        # A single layer would not repay the two layout conversions.
        if len(run) > 1:
            x = _run_fused_layers(x, run, destination)
        else:
            x = run_planar_layer(x, *run[0], out=destination)
