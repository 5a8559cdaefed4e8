"""The interface of a recipe, and the losses and schedules that recipes share."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tchebisr import distributed
from tchebisr.training.dataset import TrainingDataset
from tchebisr.training.sampler import CropSampler
from tchebisr.training.settings import Settings
from tchebisr.training.state import TrainState

SOAP_EPSILON = 1e-12  # Gradients of a loss on luma in [0, 1] are small.
_QUANTIZATION_VARIANCE = 1 / 255**2 / 12
_PSNR_ERROR_FLOOR = 2**0.5 / 255  # It bounds the weight of nearly flat crops.
_WARMUP_FRACTION = 0.02

type Schedule = Callable[[int, float], float]
"""Maps the step and the fraction of the budget that is used to the learning rate."""


@dataclasses.dataclass
class Recipe:
    """Everything that the training loop runs."""

    objective: nn.Module  # holds the model, and maps (input, target) to the loss
    optimizer: torch.optim.Optimizer
    sampler: CropSampler
    schedule: Schedule
    default_steps: int
    initial_loss_scale: float | None = None  # None without float16 gradients
    use_cuda_graph: bool = False  # requires a capturable optimizer
    may_have_unused_parameters: bool = False


class RecipeModule(Protocol):
    @property
    def MODEL_CLASS(self) -> type[nn.Module]:
        """The class that `Settings.init` must load as."""

    def build_model(self, scale: int, settings: Settings) -> nn.Module:
        """Create the model of a run without `init`."""

    def transfer_to_scale(self, source: Any, scale: int) -> Any:
        """Create a model of another scale from the weights of `source`."""

    def prepare_training(
        self,
        model: Any,
        dataset: TrainingDataset,
        settings: Settings,
        state: TrainState,
        *,
        initialize_weights: bool,
    ) -> Recipe | None:
        """Do the work that precedes gradient descent, and return its recipe if there is one."""


def should_use_mixed_precision(settings: Settings, device: torch.device) -> bool:
    return device.type == "cuda" if settings.mixed_precision is None else settings.mixed_precision


def should_use_cuda_graph(settings: Settings, device: torch.device) -> bool:
    """DistributedDataParallel rebuilds its buckets on the host, so it runs eagerly."""
    return settings.cuda_graph and device.type == "cuda" and not distributed.is_initialized()


def get_crop_size(settings: Settings, scale: int, default: int) -> int:
    """The crop size in input pixels. `default` is in output pixels, as `settings.crop` is."""
    return max((settings.crop or default) // scale, 1)


def make_warmup_linear_schedule(peak: float) -> Schedule:
    return lambda _, fraction: peak * min(0.05 + fraction / _WARMUP_FRACTION, 1) * (1 - fraction)


def _compute_rms_errors(prediction: Tensor, target: Tensor, variance_floor: float) -> Tensor:
    return ((prediction - target).square().mean((1, 2, 3)) + variance_floor).sqrt()


def compute_rmse_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean over crops of the root mean square error, so that no crop dominates."""
    return _compute_rms_errors(prediction, target, _QUANTIZATION_VARIANCE).mean()


def compute_psnr_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """A loss with the gradient of the crops' mean PSNR, negated and scaled.

    Its value is the mean RMS error, because the loop detects divergence by a ratio of losses.
    """
    errors = _compute_rms_errors(prediction, target, _PSNR_ERROR_FLOOR**2)
    logarithms = errors.log()
    return (errors.detach() + _PSNR_ERROR_FLOOR * (logarithms - logarithms.detach())).mean()
