"""Pretrained models against bicubic, on inputs that share no code with the trainer's."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

import tchebisr
from tchebisr.names import PRETRAINED_SCALES

SIZE = 288
MIN_GAINS = {"ttdsr-compact": 0.3, "ttdsr-tiny": 0.2}


def round_to_uint8(image):
    return image.round().clip(0, 255).astype(np.uint8)


def downscale(image, scale, method=Image.Resampling.BICUBIC):
    return np.array(Image.fromarray(image).resize((SIZE // scale,) * 2, method))


def add_noise(image, sigma):
    return round_to_uint8(image + np.random.default_rng(0).normal(0, sigma, image.shape))


def sharpen(image):
    return round_to_uint8(1.5 * image - 0.5 * gaussian_filter(image.astype(float), 1))


def compress_jpeg(image, quality):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=quality)
    return np.array(Image.open(file))


DEGRADATIONS = {
    "aliased": lambda image, scale: cv2.resize(
        image, (SIZE // scale,) * 2, interpolation=cv2.INTER_CUBIC
    ),
    "blurred": lambda image, scale: downscale(gaussian_filter(image, scale / 2), scale),
    "sharpened": lambda image, scale: sharpen(downscale(image, scale)),
    "noisy": lambda image, scale: add_noise(downscale(image, scale), 10),
    "jpeg": lambda image, scale: compress_jpeg(downscale(image, scale), 60),
}


def measure_gain(name, scale, degrade):
    """Return the mean PSNR gain over bicubic, in dB."""
    gains = []
    for image in (data.camera(), data.coins(), data.astronaut()[..., 1], data.coffee()[..., 1]):
        target = np.ascontiguousarray(image[:SIZE, 64 : 64 + SIZE])
        small = degrade(target, scale)
        actual, baseline = (
            peak_signal_noise_ratio(target, tchebisr.upscale(small, scale, model))
            for model in (name, "bicubic")
        )
        gains.append(actual - baseline)
    return np.mean(gains)


@pytest.mark.parametrize("degradation", DEGRADATIONS)
@pytest.mark.parametrize("scale", PRETRAINED_SCALES)
@pytest.mark.parametrize("name", MIN_GAINS)
def test_photo_model_exceeds_bicubic(name, scale, degradation):
    assert measure_gain(name, scale, DEGRADATIONS[degradation]) > MIN_GAINS[name]


@pytest.mark.parametrize("scale", PRETRAINED_SCALES)
def test_medical_model_exceeds_bicubic_after_binning_and_noise(scale):
    def degrade(image, scale):
        return add_noise(downscale(image, scale, Image.Resampling.BOX), 2)

    assert measure_gain("ttdsr-medical", scale, degrade) > 0.3
