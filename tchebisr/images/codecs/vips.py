"""Conversions to and from libvips, and the GIF codec."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyvips

from tchebisr.images.decoded import Array, DecodedImage, Frame, check_pixel_count
from tchebisr.images.formats import GIF, Format
from tchebisr.images.metadata import EXIF_PREFIX, apply_orientation

# The operation cache would keep the buffers of the last hundred files in memory.
pyvips.cache_set_max(0)

_MM_PER_INCH = 25.4
_DEFAULT_DPI = (72, 72)


def read(path: Path, max_pixels: int) -> DecodedImage:
    """Decode a GIF file."""
    return decode_animation(path.read_bytes(), GIF, max_pixels)


def write(image: DecodedImage, file: BinaryIO, quality: int | None) -> None:
    """Encode a GIF file with a new palette."""
    with translate_errors():
        strip = pyvips.Image.arrayjoin([to_vips(frame) for frame in image.frames], across=1).copy()
        if len(image.frames) > 1:
            strip.set_type(pyvips.GValue.gint_type, "page-height", image.frames[0].size[0])
            strip.set_type(pyvips.GValue.array_int_type, "delay", image.durations_ms)
            strip.set_type(pyvips.GValue.gint_type, "loop", image.loop_count)
        file.write(strip.gifsave_buffer())


def decode_animation(data: bytes, format: Format, max_pixels: int) -> DecodedImage:
    """Decode GIF or WebP `data` with one or more frames."""
    with translate_errors():
        # libvips stacks the frames vertically.
        strip = load(data, format, n=-1)
        check_pixel_count(strip.width * strip.height, max_pixels)
        stacked = from_vips(strip)
        height = strip.get_page_height()
        frame_count = strip.height // height
        durations = strip.get("delay") if frame_count > 1 else [None]
        frames = [
            replace(stacked, pixels=pixels, duration_ms=duration, source_size=pixels.shape[:2])
            for pixels, duration in zip(
                np.split(stacked.pixels, frame_count), durations, strict=True
            )
        ]
        upright = [apply_orientation(frame) for frame in frames]
        return DecodedImage(upright, format, loop_count=get_field(strip, "loop") or 0)


def load(data: bytes, format: Format, fail_on: str = "error", **options: int) -> Any:
    """Parse the header of `data`, and return a libvips image that decodes on demand."""
    loader = getattr(pyvips.Image, f"{format.name.lower()}load_buffer")
    return loader(data, access="sequential", fail_on=fail_on, **options)


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert a libvips error to a one-line ValueError."""
    try:
        yield
    except pyvips.Error as error:
        lines = dict.fromkeys((error.detail or error.message).strip().splitlines())
        raise ValueError("; ".join(list(lines)[:3])) from error


def get_field(image: Any, name: str) -> Any:
    """Return a metadata field of a libvips image, or None."""
    return image.get(name) if image.get_typeof(name) else None


def from_vips(image: Any) -> Frame:
    """Decode a libvips image in its stored orientation. CMYK becomes sRGB."""
    has_resolution = image.xres != 1  # libvips's default is 1 pixel per millimeter.
    if image.interpretation == "cmyk":
        image = _transform_cmyk(image)
    return Frame(
        image.numpy().reshape(image.height, image.width, image.bands),
        dpi=(image.xres * _MM_PER_INCH, image.yres * _MM_PER_INCH) if has_resolution else None,
        icc_profile=get_field(image, "icc-profile-data"),
        exif=(get_field(image, "exif-data") or b"").removeprefix(EXIF_PREFIX),
        xmp=get_field(image, "xmp-data"),
    )


def to_vips(frame: Frame) -> Any:
    """Wrap the pixels, resolution and ICC profile of `frame` in a libvips image."""
    pixels = np.ascontiguousarray(frame.pixels)
    # The savers convert the values unless the interpretation matches the dtype.
    gray, color = ("grey16", "rgb16") if pixels.dtype == np.uint16 else ("b-w", "srgb")
    x_dpi, y_dpi = frame.get_output_dpi() or _DEFAULT_DPI
    image = pyvips.Image.new_from_array(pixels).copy(
        interpretation=color if pixels.shape[2] > 2 else gray,
        xres=x_dpi / _MM_PER_INCH,
        yres=y_dpi / _MM_PER_INCH,
    )
    if frame.icc_profile:
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", frame.icc_profile)
    return image


def stream_frame(
    frame: Frame, format: Format, file: BinaryIO, *, offset: int, metadata: bytes, **options: Any
) -> None:
    """Encode `frame` to `file`, with `metadata` inserted at byte `offset` of the encoder's output.

    Encoding to a buffer would take more than twice the file's size in memory.
    """
    errors: list[BaseException] = []
    byte_count = 0

    def write_chunk(chunk: bytes) -> int:
        nonlocal byte_count
        split = offset - byte_count
        parts = (chunk[:split], metadata, chunk[split:]) if 0 <= split < len(chunk) else (chunk,)
        try:
            file.writelines(parts)
        except BaseException as error:  # cffi would print it and continue.
            errors.append(error)
            return -1
        byte_count += len(chunk)
        return len(chunk)

    target = pyvips.TargetCustom()
    target.on_write(write_chunk)
    try:
        with translate_errors():
            getattr(to_vips(frame), f"{format.name.lower()}save_target")(target, **options)
    finally:
        if errors:
            raise errors[0]


def convert_cmyk_to_srgb(pixels: Array, icc_profile: bytes | None) -> Array:
    """Convert (H, W, 4) inks with `icc_profile`, or with a generic press profile."""
    image = to_vips(Frame(pixels, icc_profile=icc_profile)).copy(interpretation="cmyk")
    with translate_errors():
        return from_vips(image).pixels


def convert_lab_to_srgb(lab: Array, bit_depth: int) -> Array:
    """Convert (H, W, 3) float32 CIELAB values to 8-bit or 16-bit sRGB."""
    image = pyvips.Image.new_from_array(lab, interpretation="lab")
    return from_vips(image.colourspace("srgb" if bit_depth == 8 else "rgb16")).pixels


def _transform_cmyk(image: Any) -> Any:
    bit_depth = 8 if image.format == "uchar" else 16
    return image.icc_transform("srgb", embedded=True, input_profile="cmyk", depth=bit_depth)
