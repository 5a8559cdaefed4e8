"""One zero-padded, channels-last layer and its gradients, as autograd records them.

Float16 and bfloat16 layers of up to 32 channels run on these kernels, and all others on cuDNN.

Layout: a window row, K pixels of C channels, is contiguous, and is the reduction axis of a matmul.
A column is `_BAND_HEIGHT` vertically adjacent output pixels, which share their window rows. Columns
are numbered across bands and images, so a block is full at any width. The input gradient is the
layer with flipped weights. The weight gradient adds one partial sum per program, in a fixed order.

Bound: memory traffic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tchebisr.ops._common.conv_stack import backpropagate_activation
from tchebisr.ops._common.tensors import ceil_div, to_channels_last
from tchebisr.ops.backends import torch_fallback
from tchebisr.ops.backends.triton.common import (
    H100_SM_COUNT,
    MIN_DOT_SIZE,
    LaunchConfig,
    dot,
    get_block_size,
    get_config,
    launch,
    leaky_relu,
)

CONFIGS = {
    "band_layer_half": LaunchConfig(block_size=64, num_stages=1, block_k=32),
    "band_gradient_half": LaunchConfig(
        block_size=32,
        num_stages=2,
        block_k=32,
        target_program_count=2 * H100_SM_COUNT,
        max_registers=255,
    ),
}

_BAND_HEIGHT = 4
_MAX_CHANNELS = 32
_MAX_KERNEL_SIZE = 8
_MAX_WINDOW_LENGTH = 128
_MAX_INDEX = 1 << 30  # Pixel indices and offsets within a row are int32.
_SIZE_ARGUMENTS = ["image_count", "height", "width", "out_height", "out_width", "padding"]


@triton.jit
def _locate_columns(
    block: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    BLOCK: tl.constexpr,
    BAND_HEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the image, the top row and the x coordinate of each column of `block`."""
    columns = block * BLOCK + tl.arange(0, BLOCK)
    bands = columns // out_width
    band_count = tl.cdiv(out_height, BAND_HEIGHT)
    return bands // band_count, bands % band_count * BAND_HEIGHT, columns % out_width


@triton.jit
def _locate_rows(
    images: tl.tensor,
    rows: tl.tensor,
    lefts: tl.tensor,
    elements: tl.tensor,
    shape: tl.tuple,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and the mask of `elements` in runs of PIXELS pixels from `lefts`."""
    image_count, height, width = shape
    row_length = width * CHANNELS
    row_offsets = (images * height + rows).to(tl.int64) * row_length
    offsets_in_row = lefts[:, None] * CHANNELS + elements[None, :]
    mask = ((images < image_count) & (rows >= 0) & (rows < height))[:, None]
    mask &= (offsets_in_row >= 0) & (offsets_in_row < row_length)
    mask &= (elements < PIXELS * CHANNELS)[None, :]
    return row_offsets[:, None] + offsets_in_row, mask


@triton.jit
def _load_band(
    ptr: tl.tensor,
    images: tl.tensor,
    tops: tl.tensor,
    lefts: tl.tensor,
    elements: tl.tensor,
    shape: tl.tuple,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Load ROWS matrices of (column, element), with zeros outside the image."""
    rows: tl.tuple = ()
    for dy in tl.static_range(ROWS):
        offsets, mask = _locate_rows(images, tops + dy, lefts, elements, shape, CHANNELS, PIXELS)
        rows += (tl.load(ptr + offsets, mask=mask, other=0.0),)
    return rows


@triton.jit
def _locate_filter_row(
    dy: tl.tensor,
    elements: tl.tensor,
    outputs: tl.tensor,
    WINDOW_LENGTH: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return offsets and a mask in a (K, K, C_in, C_out) tensor."""
    offsets = (dy * WINDOW_LENGTH + elements[:, None]) * OUT_CHANNELS + outputs[None, :]
    return offsets, (elements < WINDOW_LENGTH)[:, None] & (outputs < OUT_CHANNELS)[None, :]


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _band_layer_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    negative_slope: tl.tensor,
    image_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    padding: tl.tensor,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    BAND_HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    WINDOW_LENGTH: tl.constexpr = SIZE * IN_CHANNELS
    images, tops, xs = _locate_columns(tl.program_id(0), out_height, out_width, BLOCK, BAND_HEIGHT)
    outputs = tl.arange(0, BLOCK_OUT)
    bias = tl.zeros((BLOCK, BLOCK_OUT), tl.float32)
    if bias_ptr is not None:
        bias += tl.load(bias_ptr + outputs, mask=outputs < OUT_CHANNELS, other=0.0)[None, :]
    sums: tl.tuple = ()
    for _ in tl.static_range(BAND_HEIGHT):
        sums += (bias,)

    for start in tl.range(0, WINDOW_LENGTH, BLOCK_K):
        elements = start + tl.arange(0, BLOCK_K)
        windows = _load_band(
            x_ptr,
            images,
            tops - padding,
            xs - padding,
            elements,
            (image_count, height, width),
            CHANNELS=IN_CHANNELS,
            PIXELS=SIZE,
            ROWS=BAND_HEIGHT + SIZE - 1,
        )
        for dy in tl.static_range(SIZE):
            offsets, mask = _locate_filter_row(dy, elements, outputs, WINDOW_LENGTH, OUT_CHANNELS)
            weights = tl.load(weight_ptr + offsets, mask=mask, other=0.0)
            updated_sums: tl.tuple = ()
            for row in tl.static_range(BAND_HEIGHT):
                updated_sums += (dot(windows[row + dy], weights, sums[row]),)
            sums = updated_sums

    out_shape = (image_count, out_height, out_width)
    for row in tl.static_range(BAND_HEIGHT):
        offsets, mask = _locate_rows(images, tops + row, xs, outputs, out_shape, OUT_CHANNELS, 1)
        tl.store(out_ptr + offsets, leaky_relu(sums[row], negative_slope), mask=mask)


@triton.jit(do_not_specialize=[*_SIZE_ARGUMENTS, "block_count"])
def _band_gradient_kernel(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    block_count: tl.tensor,
    image_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    padding: tl.tensor,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    BAND_HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    WINDOW_LENGTH: tl.constexpr = SIZE * IN_CHANNELS
    PART_COUNT: tl.constexpr = (WINDOW_LENGTH + BLOCK_K - 1) // BLOCK_K
    split = tl.program_id(0) // PART_COUNT
    elements = tl.program_id(0) % PART_COUNT * BLOCK_K + tl.arange(0, BLOCK_K)
    outputs = tl.arange(0, BLOCK_OUT)
    sums: tl.tuple = ()
    for _ in tl.static_range(SIZE):
        sums += (tl.zeros((BLOCK_K, BLOCK_OUT), tl.float32),)

    for block in tl.range(split, block_count, tl.num_programs(0) // PART_COUNT):
        images, tops, xs = _locate_columns(block, out_height, out_width, BLOCK, BAND_HEIGHT)
        windows = _load_band(
            x_ptr,
            images,
            tops - padding,
            xs - padding,
            elements,
            (image_count, height, width),
            CHANNELS=IN_CHANNELS,
            PIXELS=SIZE,
            ROWS=BAND_HEIGHT + SIZE - 1,
        )
        gradients = _load_band(
            grad_ptr,
            images,
            tops,
            xs,
            outputs,
            (image_count, out_height, out_width),
            CHANNELS=OUT_CHANNELS,
            PIXELS=1,
            ROWS=BAND_HEIGHT,
        )
        for row in tl.static_range(BAND_HEIGHT):
            updated_sums: tl.tuple = ()
            for dy in tl.static_range(SIZE):
                updated_sums += (dot(tl.trans(windows[row + dy]), gradients[row], sums[dy]),)
            sums = updated_sums

    partial_sums_ptr += split * (SIZE * WINDOW_LENGTH * OUT_CHANNELS)
    for dy in tl.static_range(SIZE):
        offsets, mask = _locate_filter_row(dy, elements, outputs, WINDOW_LENGTH, OUT_CHANNELS)
        tl.store(partial_sums_ptr + offsets, sums[dy], mask=mask)


def _is_supported(x: Tensor, weight_shape: torch.Size) -> bool:
    out_channels, in_channels, kernel_size, _ = weight_shape
    batch_size, _, height, width = x.shape
    # Padding and the last band can make the output larger than `x`.
    height += kernel_size + _BAND_HEIGHT
    width += kernel_size
    return (
        x.dtype != torch.float32
        and max(out_channels, in_channels) <= _MAX_CHANNELS
        and kernel_size <= _MAX_KERNEL_SIZE
        and kernel_size * in_channels <= _MAX_WINDOW_LENGTH
        and max(batch_size * height, _MAX_CHANNELS) * width < _MAX_INDEX
    )


def _plan_blocks(
    x: Tensor, output: Tensor, kernel_size: int, padding: int, config: LaunchConfig
) -> tuple[int, dict[str, int]]:
    """Return the number of blocks of columns, and the arguments that both kernels take."""
    image_count, in_channels, height, width = x.shape
    _, out_channels, out_height, out_width = output.shape
    column_count = image_count * ceil_div(out_height, _BAND_HEIGHT) * out_width
    return ceil_div(column_count, config.block_size), {
        "image_count": image_count,
        "height": height,
        "width": width,
        "out_height": out_height,
        "out_width": out_width,
        "padding": padding,
        "IN_CHANNELS": in_channels,
        "OUT_CHANNELS": out_channels,
        "SIZE": kernel_size,
        "BAND_HEIGHT": _BAND_HEIGHT,
        "BLOCK": config.block_size,
        "BLOCK_K": get_block_size(kernel_size * in_channels, MIN_DOT_SIZE, config.block_k),
        "BLOCK_OUT": get_block_size(out_channels, MIN_DOT_SIZE),
    }


def conv_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, negative_slope: float, padding: int, out: Tensor
) -> None:
    if not _is_supported(x, weight.shape):
        torch_fallback.conv_layer(x, weight, bias, negative_slope, padding, out)
        return
    config = get_config(CONFIGS, "band_layer", x)
    block_count, arguments = _plan_blocks(x, out, weight.shape[2], padding, config)
    weight = weight.permute(2, 3, 1, 0)
    launch(
        _band_layer_kernel,
        block_count,
        config,
        x_ptr=to_channels_last(x),
        weight_ptr=x.new_empty(weight.shape).copy_(weight),
        bias_ptr=None if bias is None else bias.contiguous(),
        out_ptr=out,
        negative_slope=float(negative_slope),
        **arguments,
    )


def conv_layer_input_gradient(
    grad: Tensor, output: Tensor, weight: Tensor, negative_slope: float, padding: int, out: Tensor
) -> None:
    if not _is_supported(grad, weight.transpose(0, 1).shape):
        torch_fallback.conv_layer_input_gradient(grad, output, weight, negative_slope, padding, out)
        return
    grad = backpropagate_activation(grad, output, negative_slope)
    flipped_weight = weight.flip(2, 3).transpose(0, 1)
    conv_layer(grad, flipped_weight, None, 1.0, weight.shape[2] - 1 - padding, out)


def conv_layer_weight_gradient(
    grad: Tensor, output: Tensor, x: Tensor, negative_slope: float, padding: int, out: Tensor
) -> None:
    if not _is_supported(x, out.shape):
        torch_fallback.conv_layer_weight_gradient(grad, output, x, negative_slope, padding, out)
        return
    grad = backpropagate_activation(grad, output, negative_slope)
    _, in_channels, kernel_size, _ = out.shape
    config = get_config(CONFIGS, "band_gradient", x)
    block_count, arguments = _plan_blocks(x, grad, kernel_size, padding, config)
    part_count = ceil_div(kernel_size * in_channels, arguments["BLOCK_K"])
    split_count = min(config.target_program_count // part_count, block_count)
    total = out.permute(2, 3, 1, 0)
    partial_sums = out.new_empty((split_count, *total.shape))
    launch(
        _band_gradient_kernel,
        split_count * part_count,
        config,
        x_ptr=to_channels_last(x),
        grad_ptr=to_channels_last(grad),
        partial_sums_ptr=partial_sums,
        block_count=block_count,
        **arguments,
    )
    total.copy_(partial_sums.sum(0))
