"""TTDSR's default recipe and the paper's. Both differentiate through the folded network."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tchebisr import distributed, ops
from tchebisr.models import TTDSR
from tchebisr.models.folding import fold_transform_into_filter
from tchebisr.ops._common.patches import extract_patches
from tchebisr.training.capturable_optimizer import CapturableSOAP
from tchebisr.training.dataset import TrainingDataset
from tchebisr.training.optimizer import SOAP
from tchebisr.training.recipes import base
from tchebisr.training.sampler import CropSampler, PairSampler, get_sampler_class
from tchebisr.training.settings import Settings
from tchebisr.training.state import TrainState

MODEL_CLASS = TTDSR

_PAPER_BATCH_SIZE = 64
_PAPER_CROP_SIZE = 32
_PAPER_EPOCHS = 100
_PAPER_L2_PENALTY = 0.01
_PAPER_LEARNING_RATE = 1e-3

_BATCH_SIZE = 16
_HIDDEN_SIZE = 64  # A crop and its halo fill whole SIMD vectors.
_STEPS = 40_000
_FINETUNING_STEPS = 3_000
_LEARNING_RATE = 0.05
_FINETUNING_LEARNING_RATE = 0.02
_OUTER_TAIL_KERNEL_SIZE = 7
# Whitening stops at this variance. Below it are the directions that bicubic upscaling almost
# removes, where large weights would only amplify quantization noise.
_VARIANCE_FLOOR = 2e-4
_DETAIL_MAGNITUDE = 0.05  # of image detail, and so of the tail's activations
_BIAS_LR_SCALE = 0.1  # relative to the magnitude of a layer's activations


class _Objective(nn.Module):
    def __init__(self, model: TTDSR, *, use_paper_loss: bool, mixed_precision: bool) -> None:
        super().__init__()
        self.model = model
        self.use_paper_loss = use_paper_loss
        self.mixed_precision = mixed_precision

    def forward(self, image: Tensor, target: Tensor) -> Tensor:
        model = self.model
        excess_padding = model.input_halo * model.scale - model.output_halo
        bicubic = F.pad(ops.enlarge(image, model.scale), (-excess_padding,) * 4)
        # Not bfloat16, which would round away the eighth bit of the image.
        network_input = bicubic.half() if self.mixed_precision else bicubic
        prediction = model.forward_upsampled(network_input, add_bicubic=False).float()
        if model.residual:
            prediction = prediction + F.pad(bicubic, (-model.output_halo,) * 4)
        if not self.use_paper_loss:
            return base.compute_rmse_loss(prediction, target)
        layers: list[Any] = [model.low, model.low_mix, *model.branches, model.merge]
        penalty = sum(layer.weight.square().sum() for layer in layers)
        return (prediction - target).square().sum() / len(target) + _PAPER_L2_PENALTY * penalty


def build_model(scale: int, settings: Settings) -> TTDSR:
    """The default tail's pattern, 1x1 layers between two 7x7 layers, extends to any depth."""
    config = dict(settings.config)
    if "tail_widths" in config and "tail_kernels" not in config:
        last_index = len(config["tail_widths"])
        config["tail_kernels"] = [
            _OUTER_TAIL_KERNEL_SIZE if index in (0, last_index) else 1
            for index in range(last_index + 1)
        ]
    return TTDSR(scale, **config)


def transfer_to_scale(source: TTDSR, scale: int) -> TTDSR:
    """The network runs on the upscaled image, so every weight transfers."""
    config: dict[str, Any] = source.config | {"scale": scale}
    model = TTDSR(**config)
    model.load_state_dict(source.state_dict())
    return model


def prepare_training(
    model: TTDSR,
    dataset: TrainingDataset,
    settings: Settings,
    state: TrainState,
    *,
    initialize_weights: bool,
) -> base.Recipe:
    is_paper = settings.recipe == "paper"
    default_crop_size = _PAPER_CROP_SIZE if is_paper else _HIDDEN_SIZE - model.output_halo
    sampler = get_sampler_class(dataset, prefer_tiles=True)(
        dataset,
        batch_size=settings.batch or (_PAPER_BATCH_SIZE if is_paper else _BATCH_SIZE),
        crop_size=base.get_crop_size(settings, model.scale, default_crop_size),
        input_halo=model.input_halo,
        seed=settings.seed,
    )
    make_recipe = _make_paper_recipe if is_paper else _make_default_recipe
    return make_recipe(model, sampler, settings, initialize_weights)


def _make_paper_recipe(
    model: TTDSR, sampler: CropSampler, settings: Settings, initialize_weights: bool
) -> base.Recipe:
    dataset = sampler.dataset
    mixed_precision = base.should_use_mixed_precision(settings, dataset.device)
    use_cuda_graph = base.should_use_cuda_graph(settings, dataset.device)
    if initialize_weights:
        _init_xavier(model)
    learning_rate = settings.learning_rate or _PAPER_LEARNING_RATE
    # Only the fused implementation skips an overflowed step without a host synchronization.
    optimizer = torch.optim.Adam(
        model.parameters(),
        learning_rate,
        eps=1e-7,
        fused=use_cuda_graph or None,
        capturable=use_cuda_graph,
    )
    return base.Recipe(
        objective=_Objective(model, use_paper_loss=True, mixed_precision=mixed_precision),
        optimizer=optimizer,
        sampler=sampler,
        schedule=lambda step, fraction: learning_rate,
        default_steps=math.ceil(
            _PAPER_EPOCHS * dataset.count_target_pixels() / sampler.pixels_per_step
        ),
        initial_loss_scale=sampler.batch_size if mixed_precision else None,
        use_cuda_graph=use_cuda_graph,
    )


def _make_default_recipe(
    model: TTDSR, sampler: CropSampler, settings: Settings, initialize_weights: bool
) -> base.Recipe:
    mixed_precision = base.should_use_mixed_precision(settings, sampler.dataset.device)
    use_cuda_graph = base.should_use_cuda_graph(settings, sampler.dataset.device)
    preconditioners = _compute_preconditioners(model, sampler)
    if initialize_weights:
        _init_whitened(model, preconditioners)
    is_finetuning = settings.init is not None
    default_rate = _FINETUNING_LEARNING_RATE if is_finetuning else _LEARNING_RATE
    return base.Recipe(
        objective=_Objective(model, use_paper_loss=False, mixed_precision=mixed_precision),
        optimizer=_make_soap(model, preconditioners, CapturableSOAP if use_cuda_graph else SOAP),
        sampler=sampler,
        schedule=base.make_warmup_linear_schedule(settings.learning_rate or default_rate),
        default_steps=_FINETUNING_STEPS if is_finetuning else _STEPS,
        initial_loss_scale=sampler.pixels_per_step if mixed_precision else None,
        use_cuda_graph=use_cuda_graph,
    )


def _list_layers(model: TTDSR) -> list[Any]:
    """The convolutions. Their order is part of the checkpoint format."""
    return [model.low, *model.branches, model.low_mix, model.merge, *model.tail]


def _get_weight_magnitude(layer: Any, preconditioners: dict[Any, Tensor]) -> float:
    return 1 / 8 if layer in preconditioners else layer.weight[0].numel() ** -0.5


def _init_xavier(model: TTDSR) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)


@torch.no_grad()
def _init_whitened(model: TTDSR, preconditioners: dict[Any, Tensor]) -> None:
    gains = {model.low_mix: 0.3, model.merge: 0.3, model.tail[-1]: 0.1}
    for layer in _list_layers(model):
        deviation = gains.get(layer, 1.0) * _get_weight_magnitude(layer, preconditioners)
        if (preconditioner := preconditioners.get(layer)) is not None:
            noise = torch.randn(len(layer.weight), len(preconditioner)).to(layer.weight)
            layer.weight.copy_((deviation * noise @ preconditioner).view_as(layer.weight))
        else:
            layer.weight.copy_(deviation * torch.randn(layer.weight.shape))
        layer.bias.zero_()


def _make_soap(model: TTDSR, preconditioners: dict[Any, Tensor], soap_class: type[SOAP]) -> SOAP:
    """Each `lr_scale` is the magnitude of the initial weights, so one rate suits every layer."""
    groups: list[dict[str, Any]] = [{"params": [model.inverse.weight], "lr_scale": 1 / 8}]
    for layer in _list_layers(model):
        is_in_transform_domain = layer in preconditioners or layer is model.low_mix
        activation_magnitude = 1.0 if is_in_transform_domain else _DETAIL_MAGNITUDE
        weight_magnitude = _get_weight_magnitude(layer, preconditioners)
        groups.append({"params": [layer.weight], "lr_scale": weight_magnitude})
        groups.append({"params": [layer.bias], "lr_scale": activation_magnitude * _BIAS_LR_SCALE})
    optimizer = soap_class(groups, eps=base.SOAP_EPSILON, max_precondition_dim=math.inf)
    for layer, preconditioner in preconditioners.items():
        optimizer.set_preconditioner(layer.weight, preconditioner)
    return optimizer


@torch.no_grad()
def _compute_preconditioners(model: TTDSR, sampler: CropSampler) -> dict[Any, Tensor]:
    """Preconditioners of the layers that read the transform, whose inputs are ill-conditioned."""
    patch_sampler = PairSampler(
        sampler.dataset,
        batch_size=256,
        crop_size=1,
        input_halo=model.input_halo + 4,
        seed=sampler.seed,
    )
    bicubic = ops.enlarge(patch_sampler.sample_batch(0, all_ranks=True).input, model.scale)
    preconditioners: dict[Any, Tensor] = {model.low: _compute_whitening(model.low, 0, bicubic)}
    for branch in model.branches:
        preconditioners[branch] = _compute_whitening(branch, model.split + 1, bicubic)
    return preconditioners


def _compute_whitening(layer: Any, first_channel: int, bicubic: Tensor) -> Tensor:
    """Weight directions (K, D) whose responses to `bicubic` are uncorrelated.

    They are scaled by the inverse fourth root of the variance, since Adam normalizes the rest.
    """
    shape = layer.weight.shape[1:]
    unit_weights = torch.eye(shape.numel(), device=bicubic.device).view(-1, *shape)
    filters = fold_transform_into_filter(unit_weights, first_channel)
    patches = extract_patches(bicubic, filters.shape[2], 5).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(patches.T @ patches / len(patches))
    responses = filters.flatten(1).double() @ (eigenvectors * eigenvalues.clamp(min=0).sqrt())
    directions, deviations, _ = torch.linalg.svd(responses, full_matrices=False)
    rank = max(int((deviations**2 > _VARIANCE_FLOOR / 1000).sum()), 1)
    norms = ((deviations[:rank] ** 2 + _VARIANCE_FLOOR) ** 0.5 * _DETAIL_MAGNITUDE) ** -0.5
    return distributed.broadcast_from_rank0((directions[:, :rank] * norms).T.float().contiguous())
