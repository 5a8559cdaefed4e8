"""Compact TTDSR's training objective in plain torch, as fast as oneDNN runs it.

The layers are channels-last and zero-padded, and a border of the result
is not scored. They are bfloat16 where the processor has bfloat16 dot products.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tchebisr import ops
from tchebisr.training.recipes.base import compute_psnr_loss

WINDOW_SIZE = 8
UNSCORED_BORDER = 2  # input pixels
DTYPE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


class PlainCompactObjective(nn.Module):
    """Takes the batches of `model`'s recipe, and scores the same number of pixels."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.head_size = math.ceil(WINDOW_SIZE / model.scale)
        self.register_buffer("ac_basis", ops.tchebichef_basis()[1:].flatten(1))

    def forward(self, image, target):
        model = self.model
        scale = model.scale
        size = self.head_size
        scored_size = image.shape[2] - 2 * model.crop_halo
        input_size = scored_size + 2 * UNSCORED_BORDER + size - 1 + WINDOW_SIZE - 1
        start = (image.shape[2] - input_size) // 2
        image = image[:, :, start : start + input_size, start : start + input_size]

        windows = image[:, 0].unfold(1, WINDOW_SIZE, 1).unfold(2, WINDOW_SIZE, 1)
        means = F.avg_pool2d(image, WINDOW_SIZE, 1)[:, 0, :, :, None, None]
        centered = torch.sub(windows, means, out=torch.empty(windows.shape, dtype=DTYPE))
        stem = model.pointwise.weight.flatten(1) @ self.ac_basis
        x = F.leaky_relu(F.linear(centered.flatten(3), stem.to(DTYPE)).permute(0, 3, 1, 2), 0.1)
        for layer in model.body:
            weight = layer.weight.to(DTYPE, memory_format=torch.channels_last)
            x = F.leaky_relu(F.conv2d(x, weight, padding=1), 0.1)

        # The transposed convolution as one filter per output phase.
        head = F.pad(model.inverse.weight[:, 0], (0, size * scale - WINDOW_SIZE) * 2)
        head = head.view(-1, size, scale, size, scale).flip(1, 3).permute(2, 4, 1, 3, 0)
        phases = F.conv2d(x, head.flatten(0, 1).to(DTYPE).permute(0, 3, 1, 2))
        detail = F.pixel_shuffle(phases.float().contiguous(), scale)
        detail = F.pad(detail, (-UNSCORED_BORDER * scale,) * 4)
        offset = (model.crop_halo - start) * scale
        interior = slice(offset, offset + scored_size * scale)
        bicubic = ops.enlarge(image, scale)[:, :, interior, interior]
        return compute_psnr_loss(bicubic + detail, target)
