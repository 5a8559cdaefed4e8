"""Workloads of Compact TTDSR and `conv_stack`."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tchebisr
from bench.gpu.workloads.common import (
    ProblemSize,
    Sweep,
    Workload,
    WorkloadFactory,
    compile_lazily,
    get_compute_unit,
)
from bench.gpu.workloads.images import make_luma
from bench.peers import networks
from tchebisr import ops
from tchebisr.names import PRETRAINED_SCALES
from tchebisr.ops._common.compact import compute_halo, extend_image, fold_network
from tchebisr.ops._common.conv_stack import run_plain_layer
from tchebisr.ops.conv_stack import conv_layer

_MODEL_NAMES = {"compact": "ttdsr-compact", "tiny": "ttdsr-tiny"}
_ECBSR_SHAPES = {"ttdsr-compact": (6, 40), "ttdsr-tiny": (4, 16)}  # blocks, channels
_STACK_CHANNELS = 32
_STACK_DEPTH = 8
_NEGATIVE_SLOPE = 0.1


def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """cuDNN's tensor-core kernels are channels-last. This also sets a lone channel's stride."""
    return x.to(dtype, memory_format=torch.channels_last, copy=x.stride(1) != 1)


def _run_convolutions(x: Tensor, weights: list[Tensor]) -> Tensor:
    for weight in weights[:-1]:
        x = F.leaky_relu_(F.conv2d(x, weight), _NEGATIVE_SLOPE)
    return F.conv2d(x, weights[-1])


class CudnnCompact(nn.Module):
    """The folded network on cuDNN, given the extended image and the bicubic image."""

    def __init__(self, model: tchebisr.CompactTTDSR, dtype: torch.dtype) -> None:
        super().__init__()
        params = copy.deepcopy(model).cpu().get_params()
        filters = (params.pointwise_weight * ops.tchebichef_basis()[1:]).sum(1, keepdim=True)
        _, *body, head = fold_network(filters, params, model.scale).weights
        # Tensor cores require a multiple of 8 output channels.
        head = F.pad(head, (0,) * 7 + (-len(head) % 8,))
        device = model.pointwise.weight.device
        self.weights = [_convert(weight.to(device), dtype) for weight in (filters, *body, head)]
        self.scale = model.scale

    def forward(self, extended: Tensor, bicubic: Tensor) -> Tensor:
        phases = _run_convolutions(extended, self.weights)[:, : self.scale**2]
        detail = F.pixel_shuffle(phases, self.scale)
        start = (detail.shape[2] - bicubic.shape[2]) // 2
        return bicubic + detail[:, :, start:, start:][:, :, : bicubic.shape[2], : bicubic.shape[3]]


def make_compact_workload(
    size: ProblemSize, device: torch.device, *, name: str, scale: int, dtype: torch.dtype
) -> Workload:
    """The baselines' time excludes the padding, the dtype conversion and the bicubic image."""
    model = tchebisr.load(name, scale).requires_grad_(False).to(device)
    x = make_luma(size, scale, device)
    extended = _convert(extend_image(x, compute_halo(scale, len(model.body))), dtype)
    cudnn = partial(CudnnCompact(model, dtype), extended, ops.enlarge(x, scale))
    ecbsr = networks.make_ecbsr(scale, *_ECBSR_SHAPES[name]).requires_grad_(False)
    ecbsr = ecbsr.to(device, dtype, memory_format=torch.channels_last)
    return Workload(
        implementation=partial(model.run_mixed_precision if dtype == torch.float16 else model, x),
        baselines={"cudnn": cudnn, "torch.compile": compile_lazily(lambda: cudnn())},
        other_methods={"ECBSR, cudnn": partial(ecbsr, _convert(x, dtype))},
        bytes_moved=(1 + scale**2) * x.nbytes,
        multiply_adds=x.numel() * sum(map(Tensor.numel, model.parameters())),
        compute_unit=get_compute_unit(dtype),
        time_peers_as_graph=True,
    )


def make_conv_stack_workload(
    size: ProblemSize, device: torch.device, *, dtype: torch.dtype
) -> Workload:
    """The body of the default model at scale 3. The baseline's input is already channels-last."""
    shape = [side // 3 + 2 * _STACK_DEPTH for side in (size.height, size.width)]
    x = torch.randn(1, _STACK_CHANNELS, *shape, device=device, dtype=dtype)
    weights = [x.new_empty(_STACK_CHANNELS, _STACK_CHANNELS, 3, 3) for _ in range(_STACK_DEPTH)]
    weights = list(map(nn.init.kaiming_normal_, weights))
    cudnn = partial(_run_convolutions, _convert(x, dtype), [_convert(w, dtype) for w in weights])
    return Workload(
        implementation=lambda: ops.conv_stack(x, weights, negative_slope=_NEGATIVE_SLOPE),
        baselines={"cudnn": cudnn},
        bytes_moved=2 * x.nbytes,
        multiply_adds=size.height * size.width // 9 * sum(map(Tensor.numel, weights)),
        compute_unit=get_compute_unit(dtype),
        time_peers_as_graph=True,
    )


def make_layer_backward_workload(size: ProblemSize, device: torch.device) -> Workload:
    """One zero-padded float16 layer and both of its gradients, on a batch of training crops."""
    shape = (6 * size.crop_count, _STACK_CHANNELS, size.crop_size, size.crop_size)
    x = _convert(torch.randn(shape, device=device), torch.float16).requires_grad_()
    grad = torch.randn_like(x)
    weight = x.new_empty(_STACK_CHANNELS, _STACK_CHANNELS, 3, 3)
    weight = _convert(nn.init.kaiming_normal_(weight), torch.float16).requires_grad_()

    def compute_gradients(run_layer: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(
            run_layer(x, weight, None, _NEGATIVE_SLOPE, 1), [weight, x], grad
        )

    return Workload(
        implementation=partial(compute_gradients, conv_layer),
        baselines={"cudnn": partial(compute_gradients, run_plain_layer)},
        bytes_moved=6 * x.nbytes,  # two activations for each of three passes
        multiply_adds=3 * x[:, 0].numel() * weight.numel(),
        compute_unit="float16",
        time_peers_as_graph=True,
    )


_DTYPES = {"float16": torch.float16, "float32": torch.float32}

WORKLOADS: dict[str, WorkloadFactory] = {
    f"{prefix}_x{scale}_{suffix}": partial(
        make_compact_workload, name=name, scale=scale, dtype=dtype
    )
    for suffix, dtype in _DTYPES.items()
    for prefix, name in _MODEL_NAMES.items()
    for scale in PRETRAINED_SCALES
} | {
    f"conv_stack_{suffix}": partial(make_conv_stack_workload, dtype=dtype)
    for suffix, dtype in _DTYPES.items()
}
WORKLOADS["conv_layer_backward_float16"] = make_layer_backward_workload
BASELINE_NAMES = ["cudnn", "torch.compile", "ECBSR, cudnn"]
SMOKE_TEST_NAMES: list[str] = []

_FIELDS = ("target_program_count",)
SWEEPS = [
    Sweep(module, entry + entry_suffix, f"compact_x3_{workload_suffix}", fields)
    for entry_suffix, workload_suffix in (("_half", "float16"), ("", "float32"))
    for module, entry, fields in (
        ("triton.conv_stack_layer", "layer", (*_FIELDS, "block_size")),
        ("triton.compact", "stem", _FIELDS),
        ("triton.compact", "head", _FIELDS),
    )
] + [
    Sweep("triton.channels_last", entry, "conv_layer_backward_float16", fields)
    for entry, fields in (
        ("band_layer_half", ("block_size", "num_stages")),
        ("band_gradient_half", (*_FIELDS, "block_size", "num_stages", "block_k")),
    )
]
