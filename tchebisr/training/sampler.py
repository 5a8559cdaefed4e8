"""Batches of random crops. A batch depends only on the seed and the step.

A sampler works in two phases. `gather` runs on the host and copies crops out of a pool of tiles on
the device. `transform` flips and degrades them, and can be captured in a CUDA graph.
"""

import abc
import dataclasses
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, override

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from tchebisr import distributed
from tchebisr.degradations import KERNEL_HALO, Degradation, RandomDraws, pad_image, quantize
from tchebisr.training.dataset import Region, TrainingDataset

# Keys of the independent random streams of one seed. SERF's fit uses 2.
_BATCH_STREAM = 0
_POOL_STREAM = 1
_EPOCH_STREAM = 3

_PAIR_POOL_PIXELS = 1 << 23
_PAIR_POOL_TILES_PER_FILE = 8
_PAIR_POOL_REUSE = 4  # A pool is cropped for this multiple of its pixels.

# A pool is cropped for about 8 times its pixels. A GPU would then spend most of its time waiting
# for the host to fill pools, so it crops each for about 32 times its pixels, and holds more tiles.
_TARGET_POOL_TILES = 256
_TARGET_PIXELS_PER_POOL = 1 << 28
_GPU_TARGET_POOL_TILES = 2048
_GPU_TARGET_PIXELS_PER_POOL = 1 << 33
_AREA_EXPONENT = 0.75  # A tile's probability is proportional to this power of its area.


class _Augmentation(NamedTuple):
    factor: float
    is_rotated: bool = False


_PHOTO_AUGMENTATIONS = (
    _Augmentation(1.0),
    _Augmentation(0.9),
    _Augmentation(0.75),
    _Augmentation(0.6),
    _Augmentation(0.85, is_rotated=True),
)
_SCAN_AUGMENTATIONS = (_Augmentation(1.0), _Augmentation(0.8))


class Batch(NamedTuple):
    input: Tensor  # (N, 1, crop_size + 2 * input_halo, crop_size + 2 * input_halo)
    target: Tensor  # (N, 1, crop_size * scale, crop_size * scale)


class _TilePool:
    """Tiles of different sizes in one flat tensor."""

    def __init__(self, tiles: Sequence[Tensor], device: torch.device) -> None:
        self.sizes = np.array([tile.shape for tile in tiles])
        self._offsets = np.cumsum([0, *(tile.numel() for tile in tiles)])
        self._pixels = torch.cat([tile.flatten() for tile in tiles]).to(device)

    def gather(
        self, indices: NDArray[Any], corners: NDArray[Any], size: int, is_flipped: NDArray[Any]
    ) -> Tensor:
        """Copy (N, 1, size, size) crops at `corners` (N, 2), vertically flipped where marked."""
        rows = np.arange(size)
        rows = corners[:, :1] + np.where(is_flipped[:, None], rows[::-1], rows)
        offsets = self._offsets[indices, None] + rows * self.sizes[indices, 1:] + corners[:, 1:]
        # Row i of this view starts at pixel i, so one index copies a whole row of a crop.
        row_view = self._pixels.unfold(0, size, 1)
        crops = row_view.index_select(0, _upload(offsets.ravel(), self._pixels.device))
        return crops.view(-1, 1, size, size)


@dataclasses.dataclass(eq=False)
class CropSampler(abc.ABC):
    """Samples targets of `crop_size` input pixels, and inputs with `input_halo` more per side."""

    dataset: TrainingDataset
    _: dataclasses.KW_ONLY
    batch_size: int  # over all ranks; rounded up to a multiple of their number
    crop_size: int
    input_halo: int
    seed: int

    def __post_init__(self) -> None:
        self.pixels_per_step = self.batch_size * (self.crop_size * self.dataset.scale) ** 2
        world_size = distributed.get_world_size()
        self.batch_size = math.ceil(self.batch_size / world_size) * world_size
        self._rank_slice = slice(distributed.get_rank(), None, world_size)
        self._pool_index = -1

    def sample_batch(self, step: int, *, all_ranks: bool = False) -> Batch:
        """Return this rank's part of the batch of `step`, or the whole batch."""
        return self.transform(*self.gather(step, all_ranks=all_ranks))

    def gather(self, step: int, *, all_ranks: bool = False) -> tuple[Tensor, ...]:
        """Return the arguments of `transform` for `step`. Their shapes never change."""
        pool_index = step // max(self._get_pixels_per_pool() // self.pixels_per_step, 1)
        if pool_index != self._pool_index:
            self._fill_pool(pool_index)
            self._pool_index = pool_index
        rng = np.random.default_rng([self.seed, _BATCH_STREAM, step])
        return self._gather_crops(rng, slice(None) if all_ranks else self._rank_slice)

    @abc.abstractmethod
    def transform(self, *tensors: Tensor) -> Batch:
        """Make the batch, without random numbers, host synchronization or host-to-device copies."""

    @abc.abstractmethod
    def _get_pixels_per_pool(self) -> int:
        """The number of target pixels that are sampled before the pool is replaced."""

    @abc.abstractmethod
    def _fill_pool(self, pool_index: int) -> None: ...

    @abc.abstractmethod
    def _gather_crops(self, rng: np.random.Generator, rank_slice: slice) -> tuple[Tensor, ...]: ...


class PairSampler(CropSampler):
    """Crops tiles whose inputs exist already: real pairs, or tiles degraded as a whole."""

    @override
    def transform(self, *tensors: Tensor) -> Batch:
        inputs, targets, flags = tensors
        is_mirrored, is_transposed = flags.unbind()
        return _flip_and_transpose(inputs, targets, is_mirrored, is_transposed)

    @override
    def _get_pixels_per_pool(self) -> int:
        return _PAIR_POOL_REUSE * _PAIR_POOL_PIXELS

    @override
    def _fill_pool(self, pool_index: int) -> None:
        dataset = self.dataset
        rng = np.random.default_rng([self.seed, _POOL_STREAM, pool_index])
        orders = [rng.permutation(dataset.file_count) for _ in range(_PAIR_POOL_TILES_PER_FILE)]
        inputs = []
        targets = []
        pixel_count = 0
        for file_index in np.concatenate(orders).tolist():
            pair = dataset.sample_tile(file_index, self.crop_size * dataset.scale, rng)
            inputs.append(pad_image(pair.input, self.input_halo))
            targets.append(pair.target)
            pixel_count += pair.target.numel()
            if pixel_count >= _PAIR_POOL_PIXELS:
                break
        self._inputs = _TilePool(inputs, dataset.device)
        self._targets = _TilePool(targets, dataset.device)

    @override
    def _gather_crops(self, rng: np.random.Generator, rank_slice: slice) -> tuple[Tensor, ...]:
        scale = self.dataset.scale
        input_size = self.crop_size + 2 * self.input_halo
        indices = rng.integers(len(self._inputs.sizes), size=self.batch_size)
        corners = rng.integers(self._inputs.sizes[indices] - input_size + 1)[rank_slice]
        flags = rng.integers(2, size=(self.batch_size, 3)).astype(bool)[rank_slice]
        indices = indices[rank_slice]
        return (
            self._inputs.gather(indices, corners, input_size, flags[:, 0]),
            self._targets.gather(indices, corners * scale, self.crop_size * scale, flags[:, 0]),
            _upload_flags(flags[:, 1:], self.dataset.device),
        )


class DegradingSampler(CropSampler):
    """Crops ground-truth tiles, and degrades every crop with its own random parameters.

    The pools pass through every augmented copy of every tile once per epoch.
    """

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        dataset = self.dataset
        self._degradation = Degradation(dataset.degradation, dataset.scale, dataset.device)
        self._generator = torch.Generator(dataset.device)
        self._is_on_gpu = dataset.device.type == "cuda"
        self._target_size = self.crop_size * dataset.scale
        self._target_halo = (self.input_halo + KERNEL_HALO) * dataset.scale
        is_scan = dataset.degradation == "scan"
        self._augmentations = _SCAN_AUGMENTATIONS if is_scan else _PHOTO_AUGMENTATIONS
        file_indices = range(dataset.file_count)
        self._regions = [tile for index in file_indices for tile in dataset.iterate_tiles(index)]

    @override
    def transform(self, *tensors: Tensor) -> Batch:
        crops, flags, uniform, noise = tensors
        is_mirrored, is_transposed, is_inverted, is_eight_bit = flags.unbind()
        if self._degradation.name == "scan":  # Scans are stored in either polarity.
            crops = crops.lerp(1 - crops, is_inverted)
        inputs = self._degradation.apply(crops[:, 0], RandomDraws(uniform, noise))[:, None]
        if self._degradation.name == "bicubic":
            inputs = inputs.lerp(quantize(inputs, 255), is_eight_bit)
        interior = slice(self._target_halo, -self._target_halo)
        # The kernels are symmetric, so flipping last is equivalent, and touches fewer pixels.
        return _flip_and_transpose(
            inputs, crops[:, :, interior, interior], is_mirrored, is_transposed
        )

    @override
    def _get_pixels_per_pool(self) -> int:
        return _GPU_TARGET_PIXELS_PER_POOL if self._is_on_gpu else _TARGET_PIXELS_PER_POOL

    @override
    def _fill_pool(self, pool_index: int) -> None:
        copy_count = len(self._regions) * len(self._augmentations)
        max_tile_count = _GPU_TARGET_POOL_TILES if self._is_on_gpu else _TARGET_POOL_TILES
        pools_per_epoch = math.ceil(copy_count / max_tile_count)
        epoch, index_in_epoch = divmod(pool_index, pools_per_epoch)
        rng = np.random.default_rng([self.seed, _EPOCH_STREAM, epoch])
        copy_indices = rng.permutation(copy_count)[index_in_epoch::pools_per_epoch]
        angles = rng.uniform(8, 37, copy_count)[copy_indices]
        regions = [self._regions[index] for index in copy_indices // len(self._augmentations)]
        augmentations = [self._augmentations[x] for x in copy_indices % len(self._augmentations)]
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            results = list(executor.map(self._make_tile, regions, augmentations, angles))
        vars(self).pop("_pool", None)  # Frees its device memory first.
        self._pool = _TilePool([tile for tile, _ in results], self.dataset.device)
        weights = np.array([area for _, area in results]) ** _AREA_EXPONENT
        self._probabilities = weights / weights.sum()
        self._is_eight_bit = np.array([x.frame.quantization_levels is not None for x in regions])

    def _make_tile(
        self, region: Region, augmentation: _Augmentation, angle: float
    ) -> tuple[Tensor, int]:
        """Return an augmented tile with its symmetric halo, and its area before padding."""
        pixels = self.dataset.split.read(region).target.numpy()
        pixels = _augment(pixels, augmentation, angle)
        halo = self._target_halo
        padding = [(halo, halo + max(self._target_size - size, 0)) for size in pixels.shape]
        return torch.from_numpy(np.pad(pixels, padding, "symmetric")), pixels.size

    @override
    def _gather_crops(self, rng: np.random.Generator, rank_slice: slice) -> tuple[Tensor, ...]:
        padded_size = self._target_size + 2 * self._target_halo
        input_size = self.crop_size + 2 * self.input_halo
        indices = rng.choice(len(self._probabilities), self.batch_size, p=self._probabilities)
        corners = rng.integers(self._pool.sizes[indices] - padded_size + 1)[rank_slice]
        flags = np.column_stack(
            [rng.random((self.batch_size, 4)) < 0.5, self._is_eight_bit[indices]]
        )
        flags = flags[rank_slice]
        self._generator.manual_seed(int(rng.integers(1 << 62)))
        draws = self._degradation.draw(self.batch_size, input_size, input_size, self._generator)
        return (
            self._pool.gather(indices[rank_slice], corners, padded_size, flags[:, 0]),
            _upload_flags(flags[:, 1:], self.dataset.device),
            draws.uniform[rank_slice],
            draws.noise[rank_slice],
        )


def get_sampler_class(dataset: TrainingDataset, *, prefer_tiles: bool = False) -> type[CropSampler]:
    """With `prefer_tiles`, the bicubic degradation is applied once per tile, which is cheaper."""
    if dataset.has_targets or (prefer_tiles and dataset.degradation == "bicubic"):
        return PairSampler
    return DegradingSampler


def _upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the GPU to finish the previous step."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _upload_flags(flags: NDArray[np.bool_], device: torch.device) -> Tensor:
    """Convert (N, K) flags to (K, N, 1, 1, 1) weights of 0 or 1."""
    return _upload(flags.T[:, :, None, None, None].astype(np.float32), device)


def _flip_and_transpose(
    inputs: Tensor, targets: Tensor, is_mirrored: Tensor, is_transposed: Tensor
) -> Batch:
    results = []
    for crops in (inputs, targets):
        # `lerp` is exact for weights 0 and 1, and unlike `where` it is vectorized on the CPU.
        crops = crops.lerp(crops.flip(3), is_mirrored)
        transposed = crops.mT.clone(memory_format=torch.contiguous_format)
        results.append(crops.lerp_(transposed, is_transposed))
    return Batch(*results)


def _augment(
    pixels: NDArray[np.float32], augmentation: _Augmentation, angle: float
) -> NDArray[np.float32]:
    """Rotate by `angle` degrees and keep the inscribed square if requested; then downscale."""
    if augmentation == _Augmentation(1.0):
        return pixels
    image = Image.fromarray(pixels)
    radians = math.radians(angle)
    size = int(min(image.size) / (math.cos(radians) + math.sin(radians))) - 4
    if augmentation.is_rotated and size > 0:
        left = (image.width - size) // 2
        top = (image.height - size) // 2
        image = image.rotate(angle, Image.Resampling.BICUBIC)
        image = image.crop((left, top, left + size, top + size))
    width, height = (max(round(length * augmentation.factor), 1) for length in image.size)
    return np.asarray(image.resize((width, height), Image.Resampling.LANCZOS)).clip(0, 1)
