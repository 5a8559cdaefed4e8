"""Compact TTDSR as one op. `_common/compact.py` describes its geometry."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tchebisr.basis import CHANNELS, SIZE, tchebichef_basis
from tchebisr.ops import backends, conv
from tchebisr.ops._common import checks, compat
from tchebisr.ops._common.compact import (
    CompactTTDSRParams,
    compute_differences,
    compute_halo,
    compute_output_offset,
    fold_head,
    fold_network,
    fold_stem,
    fold_with_basis,
    get_ac_basis,
    run_network,
    to_difference_filters,
)
from tchebisr.ops._common.conv_stack import run_plain_layer
from tchebisr.ops._common.exportable import is_exporting_onnx
from tchebisr.ops._common.tensors import get_compute_dtype, to_compute_dtype
from tchebisr.ops._registration import register_op
from tchebisr.ops.conv_stack import conv_layer
from tchebisr.ops.resize import count_enlarge_flops, enlarge

_OP = "compact_ttdsr"
# Input pixels that `upscale_crop` drops on each side, where zero padding has the most effect.
_CROP_BORDER = 2


def compact_ttdsr(
    image: Tensor,
    scale: int,
    params: CompactTTDSRParams,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Upscale images. Unless a derivative is required, this is one fused pass over tiles.

    Args:
        image: (N, 1, h, w).
        scale: The upscaling factor.
        params: The weights.
        dtype: The lowest precision that the layers may use. The default is the dtype of `image`.

    Returns:
        (N, 1, scale * h, scale * w), with the dtype of `image`.

    Raises:
        TypeError, ValueError: A dtype, a device or a shape does not match.
    """
    if is_exporting_onnx():
        # Not `get_ac_basis`, whose cache would keep a traced tensor.
        basis = tchebichef_basis(dtype=get_compute_dtype(image.dtype), device=image.device)
        network = fold_with_basis(params, scale, basis[1:])
        return run_network(image, network, run_plain_layer, dtype=dtype)
    # On a small image the dispatcher takes a large share of the time.
    weights = (params.pointwise_weight, *params.body_weights, params.inverse_weight)
    is_direct = compat.can_skip_dispatch(image, weights)
    return (_compact_implementation if is_direct else _compact_op)(image, scale, dtype, *params)


def compute_crop_halo(scale: int) -> int:
    """Return the input pixels of context on each side of a crop for `upscale_crop`."""
    return compute_halo(scale, depth=_CROP_BORDER)


def upscale_crop(
    image: Tensor, scale: int, params: CompactTTDSRParams, *, dtype: torch.dtype | None = None
) -> Tensor:
    """Upscale training crops without their `compute_crop_halo`, with zero-padded 3x3 layers."""
    halo = compute_crop_halo(scale)
    height, width = (size - 2 * halo for size in image.shape[2:])
    image = to_compute_dtype(image)
    stem = fold_stem(params.pointwise_weight, get_ac_basis(image.dtype, image.device))
    head = fold_head(params.inverse_weight, scale)
    # The head then yields `_CROP_BORDER` more pixels on each side than the result has.
    extra_size = 2 * _CROP_BORDER + (head.shape[2] - 1) + (SIZE - 1)
    features = image[:, :, : height + extra_size, : width + extra_size]
    if dtype is None:
        features = features - features.mean((2, 3), keepdim=True)
    else:
        # Differences take twice the multiplies, but half precision would round away faint detail.
        features = compute_differences(features).to(dtype)
        stem = to_difference_filters(stem)
    features = conv_layer(features, stem, None, params.negative_slope)
    for weight in params.body_weights:
        features = conv_layer(features, weight, None, params.negative_slope, padding=1)
    # `pixel_shuffle` is several times slower on the CPU, and its gradient is not channels-last.
    phases = conv_layer(features, head, None, 1.0).permute(0, 2, 3, 1).unflatten(3, (scale, scale))
    detail = phases.transpose(2, 3).flatten(3).flatten(1, 2)[:, None]
    start = compute_output_offset(scale) + _CROP_BORDER * scale
    detail = detail[:, :, start : start + height * scale, start : start + width * scale]
    interior = slice(halo * scale, -halo * scale)
    return enlarge(image, scale)[:, :, interior, interior] + detail


def _check_network(image: Tensor, scale: int, params: CompactTTDSRParams) -> None:
    checks.check_float_tensor(_OP, "image", image, "NCHW")
    checks.check_min_int(_OP, "scale", scale, 1)
    _, channels, height, width = image.shape
    if channels != 1 or height == 0 or width == 0:
        raise ValueError(
            f"{_OP}: image must have 1 channel and at least 1 pixel per dimension, "
            f"got shape {tuple(image.shape)}"
        )
    weight = params.pointwise_weight
    checks.check_compatible_tensor(
        _OP, "pointwise_weight", weight, ("C", CHANNELS - 1, 1, 1), image
    )
    widths = [weight.shape[0]]
    for weight in params.body_weights:
        checks.check_compatible_tensor(_OP, "body_weights", weight, ("C", widths[-1], 3, 3), image)
        widths.append(weight.shape[0])
    checks.check_compatible_tensor(
        _OP, "inverse_weight", params.inverse_weight, (widths[-1], 1, SIZE, SIZE), image
    )
    if 0 in widths:
        raise ValueError(f"{_OP}: every layer must have at least 1 channel, got {widths}")


def _compact_fake(image: Tensor, scale: int, dtype: torch.dtype | None, *fields: Any) -> Tensor:
    _check_network(image, scale, CompactTTDSRParams._make(fields))
    batch_size, _, height, width = image.shape
    return image.new_empty((batch_size, 1, height * scale, width * scale))


def _compact_implementation(
    image: Tensor, scale: int, dtype: torch.dtype | None, *fields: Any
) -> Tensor:
    out = _compact_fake(image, scale, dtype, *fields)
    if out.numel():
        params = CompactTTDSRParams._make(fields)
        backends.get_backend(image).compact_ttdsr(image, scale, params, dtype, out)
    return out


def _compact_decomposition(
    image: Tensor, scale: int, dtype: torch.dtype | None, *fields: Any
) -> Tensor:
    params = CompactTTDSRParams._make(fields)
    _check_network(image, scale, params)
    # A row of the 1x1 layer, with a zero for the DC coefficient, is the transform of its filter.
    coefficients = F.pad(to_compute_dtype(params.pointwise_weight), (0, 0, 0, 0, 1, 0))
    filters = conv.adjoint(coefficients, output_size=(SIZE, SIZE))
    network = fold_network(filters, params, scale)
    return run_network(image, network, conv_layer, dtype=dtype)


def _count_compact_flops(
    image: Any, scale: int, dtype: Any, *fields: Any, out_shape: Sequence[int]
) -> int:
    """One multiply-add per weight and input pixel. The halo is not counted."""
    shapes: Any = CompactTTDSRParams._make(fields)
    layers = [shapes.pointwise_weight, *shapes.body_weights, shapes.inverse_weight]
    pixel_count = math.prod(out_shape) // scale**2
    return 2 * pixel_count * sum(map(math.prod, layers)) + count_enlarge_flops(out_shape, scale)


_compact_op = register_op(
    "compact_ttdsr(Tensor image, int scale, ScalarType? dtype, "
    "Tensor pointwise_weight, Tensor[] body_weights, Tensor inverse_weight, float negative_slope) "
    "-> Tensor",
    _compact_implementation,
    _compact_fake,
    batch_args=(0,),
    decomposition=_compact_decomposition,
    count_flops=_count_compact_flops,
)
