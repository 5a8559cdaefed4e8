"""Cases of the convolutional models, and of the resize step that `upscale` ends with."""

from functools import partial

import torch

import tchebisr
from tchebisr import ops
from tchebisr.ops.conv_stack import conv_layer
from tchebisr.ops.resize import upsample_add_to_uint8
from tests.gpu.cases.common import (
    CAPABILITIES,
    DISTINCT_CAPABILITIES,
    WITH_MATMUL,
    WITHOUT_MATMUL,
    Case,
    KernelExpectation,
    with_backward,
)

# A bfloat16 image launches the same binaries as a float16 one.
_COMPACT_DTYPES = (torch.float32, torch.float16)
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_COMPACT_STAGE = WITH_MATMUL._replace(dtypes=_COMPACT_DTYPES)

KERNELS = {
    "_upsample_kernel": WITHOUT_MATMUL,
    # One of its matmuls is too small for wgmma.
    "_fold_weights_kernel": KernelExpectation(),
    "_pack_filters_kernel": WITHOUT_MATMUL,
    "_fused_layers_kernel": WITH_MATMUL,
    "_pack_network_kernel": _COMPACT_STAGE,
    "compact_stem_kernel": _COMPACT_STAGE,
    "compact_head_kernel": _COMPACT_STAGE,
    "_conv_layer_kernel": WITH_MATMUL,
    "_band_layer_kernel": WITH_MATMUL._replace(dtypes=_HALF_DTYPES),
    "_band_gradient_kernel": WITH_MATMUL._replace(dtypes=_HALF_DTYPES, uses_wgmma=False),
    "_pack_layers_kernel": WITHOUT_MATMUL,
    "_convert_layout_kernel": WITHOUT_MATMUL,
}


def make_ttdsr_call(inputs, *, mixed_precision=False):
    model = tchebisr.load("ttdsr", 3).requires_grad_(False).to(inputs.device)
    x = inputs.make_image(scale=3)
    run_model = model.run_mixed_precision if mixed_precision else model
    return lambda: (run_model(x),)


def make_ttdsr_backward_call(inputs):
    model = tchebisr.load("ttdsr", 3).to(inputs.device)
    x = inputs.make_tensor(2, 1, 12, 12)
    return with_backward(lambda: model(x), list(model.parameters()))


def make_compact_call(inputs, *, name, scale):
    model = tchebisr.load(name, scale).requires_grad_(False).to(inputs.device)
    x = inputs.make_image(scale=scale)
    return lambda: (model(x),)


def make_conv_stack_call(inputs):
    x = inputs.make_image(32, scale=3)
    weights = [inputs.make_tensor(32, 32, 3, 3) / 256 for _ in range(2)]
    biases = [inputs.make_tensor(32) for _ in weights]
    return lambda: (ops.conv_stack(x, weights, biases),)


def make_conv_layer_call(inputs):
    x = inputs.make_image(32, scale=3, requires_grad=True)
    weight = inputs.make_tensor(32, 32, 3, 3, requires_grad=True)
    bias = inputs.make_tensor(32)
    return with_backward(lambda: conv_layer(x, weight / 256, bias, 0.1, 1), [x, weight])


def make_compact_training_call(inputs, *, name, scale):
    model = tchebisr.load(name, scale).to(inputs.device)
    crops = inputs.make_tensor(2, 1, 24, 24).float()
    forward = partial(model.forward_crop, crops, dtype=inputs.dtype)
    return with_backward(forward, list(model.parameters()))


def _make_compact_training_case(name, scale):
    make_call = partial(make_compact_training_call, name=name, scale=scale)
    return Case(make_call, (torch.float16,), DISTINCT_CAPABILITIES)


def _make_compact_case(name, scale, capabilities=DISTINCT_CAPABILITIES):
    return Case(partial(make_compact_call, name=name, scale=scale), _COMPACT_DTYPES, capabilities)


def make_color_call(inputs):
    planes = inputs.make_image(3, scale=2)[0]
    luma = inputs.make_image()[0, 0]
    return lambda: (upsample_add_to_uint8(planes, luma, gain=1.0, scale=2),)


CASES = {
    "ttdsr": Case(make_ttdsr_call),
    "ttdsr_mixed_precision": Case(
        partial(make_ttdsr_call, mixed_precision=True), dtypes=(torch.float32,)
    ),
    # Many shapes of three kernels that the "inverse" case covers in every dtype.
    "ttdsr_backward": Case(
        make_ttdsr_backward_call, dtypes=(torch.float32,), capabilities=DISTINCT_CAPABILITIES
    ),
    "compact_x2": _make_compact_case("ttdsr-compact", 2, CAPABILITIES),
    "compact_x3": _make_compact_case("ttdsr-compact", 3),
    "compact_x4": _make_compact_case("ttdsr-compact", 4),
    "tiny_x2": _make_compact_case("ttdsr-tiny", 2),
    "conv_stack": Case(make_conv_stack_call),
    "conv_layer": Case(make_conv_layer_call, _HALF_DTYPES),
    "compact_training_x2": _make_compact_training_case("ttdsr-compact", 2),
    "tiny_training_x3": _make_compact_training_case("ttdsr-tiny", 3),
    "upsample_add_to_uint8": Case(make_color_call),
}
