"""The recipe of Compact TTDSR: SOAP on crops that are each degraded at random."""

import torch
from torch import Tensor, nn

from tchebisr.models import CompactTTDSR
from tchebisr.training.capturable_optimizer import CapturableSOAP
from tchebisr.training.dataset import TrainingDataset
from tchebisr.training.optimizer import SOAP
from tchebisr.training.recipes import base
from tchebisr.training.sampler import get_sampler_class
from tchebisr.training.settings import Settings
from tchebisr.training.state import TrainState

MODEL_CLASS = CompactTTDSR

_STEPS = 40_000
_FINETUNING_STEPS = 3_000
_LEARNING_RATE = 0.02
_FINETUNING_LEARNING_RATE = 0.01
_WARMUP_STEPS = 400
_MAX_WARMUP_FRACTION = 0.1  # It shortens the warm-up of a short run.
# By scale, crop sizes in output pixels and batch sizes that cost about the same per step.
_CROP_SIZES = {1: 57, 2: 114, 3: 126, 4: 140}
_BATCH_SIZES = {1: 20, 2: 20, 3: 32, 4: 44}
# Each layer's learning rate is relative to the magnitude of its weights.
_POINTWISE_LR_SCALE = 0.25
_INVERSE_LR_SCALE = 0.02
_WEIGHT_DECAY_PER_CHANNEL = 0.001 / 32
_PRECONDITION_FREQUENCY = 64


class _Objective(nn.Module):
    def __init__(self, model: CompactTTDSR, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype

    def forward(self, image: Tensor, target: Tensor) -> Tensor:
        prediction = self.model.forward_crop(image, dtype=self.dtype)
        return base.compute_psnr_loss(prediction, target)


def build_model(scale: int, settings: Settings) -> CompactTTDSR:
    return CompactTTDSR(scale, **settings.config)


def transfer_to_scale(source: CompactTTDSR, scale: int) -> CompactTTDSR:
    """Only the inverse depends on the scale. It starts near zero, so the result near bicubic."""
    model = CompactTTDSR(**source.config | {"scale": scale})
    model.pointwise.load_state_dict(source.pointwise.state_dict())
    model.body.load_state_dict(source.body.state_dict())
    return model


def prepare_training(
    model: CompactTTDSR,
    dataset: TrainingDataset,
    settings: Settings,
    state: TrainState,
    *,
    initialize_weights: bool,
) -> base.Recipe:
    """The constructor's weights are the recipe's, so `initialize_weights` changes nothing."""
    table_scale = min(model.scale, max(_CROP_SIZES))
    sampler = get_sampler_class(dataset)(
        dataset,
        batch_size=settings.batch or _BATCH_SIZES[table_scale],
        crop_size=base.get_crop_size(settings, model.scale, _CROP_SIZES[table_scale]),
        input_halo=model.crop_halo,
        seed=settings.seed,
    )
    mixed_precision = base.should_use_mixed_precision(settings, dataset.device)
    use_cuda_graph = base.should_use_cuda_graph(settings, dataset.device)
    is_finetuning = settings.init is not None
    default_rate = _FINETUNING_LEARNING_RATE if is_finetuning else _LEARNING_RATE
    return base.Recipe(
        objective=_Objective(model, torch.float16 if mixed_precision else None),
        optimizer=_make_optimizer(model, CapturableSOAP if use_cuda_graph else SOAP),
        sampler=sampler,
        schedule=_make_schedule(settings.learning_rate or default_rate),
        default_steps=_FINETUNING_STEPS if is_finetuning else _STEPS,
        # The gradient of the loss by one pixel is about the reciprocal of the pixel count.
        initial_loss_scale=sampler.pixels_per_step if mixed_precision else None,
        use_cuda_graph=use_cuda_graph,
    )


def _make_optimizer(model: CompactTTDSR, optimizer_class: type[SOAP]) -> SOAP:
    channels = model.config["channels"]
    # The order of the parameters is part of the checkpoint format.
    groups = [
        {"params": model.pointwise.parameters(), "lr_scale": _POINTWISE_LR_SCALE},
        {"params": model.body.parameters(), "lr_scale": (9 * channels) ** -0.5},
        {"params": model.inverse.parameters(), "lr_scale": _INVERSE_LR_SCALE},
    ]
    return optimizer_class(
        groups,
        eps=base.SOAP_EPSILON,
        weight_decay=_WEIGHT_DECAY_PER_CHANNEL * min(channels, 32),
        precondition_frequency=_PRECONDITION_FREQUENCY,
    )


def _make_schedule(peak: float) -> base.Schedule:
    def compute_learning_rate(step: int, fraction: float) -> float:
        warmup = max((step + 1) / _WARMUP_STEPS, fraction / _MAX_WARMUP_FRACTION)
        return peak * min(warmup, 1) * (1 - fraction)

    return compute_learning_rate
