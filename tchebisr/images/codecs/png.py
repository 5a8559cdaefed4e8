"""PNG: pixels through libvips, or Pillow if animated, and metadata as unparsed chunks."""

import re
import struct
import zlib
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from tchebisr.images.codecs import vips
from tchebisr.images.color import attach_cicp, attach_gamma
from tchebisr.images.decoded import DecodedImage, Frame, check_pixel_count
from tchebisr.images.formats import PNG
from tchebisr.images.metadata import EXIF_PREFIX, apply_orientation, restate_exif, restate_xmp

_SIGNATURE_BYTES = 8
_HEADER_BYTES = 33  # The signature and the IHDR chunk.
_BIT_DEPTH_OFFSET = 24
_FIXED_POINT_ONE = 100_000
_MAX_XMP_BYTES = 2**24
_XMP_KEYWORD = b"XML:com.adobe.xmp\0"
_COLOR_CHUNKS = (b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"mDCV", b"cLLI")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
# XMP is restated. ImageMagick's copies of EXIF would keep the old size and orientation.
_STALE_TEXT = re.compile(rb"XML:com\.adobe\.xmp\0|Raw profile type (exif|APP1)|exif:|Thumb::")


def read(path: Path, max_pixels: int) -> DecodedImage:
    """Decode a PNG or APNG file."""
    data = path.read_bytes()
    chunks = _read_metadata_chunks(data)
    if int.from_bytes(dict(chunks).get(b"acTL", b"")[:4]) > 0:
        from tchebisr.images.codecs import pillow

        if data[_BIT_DEPTH_OFFSET] == 16:  # Pillow would reduce it to 8 bits.
            raise ValueError("16-bit animated PNG is not supported; convert it to multi-page TIFF")
        image = pillow.decode_apng(path, max_pixels)
    else:
        with vips.translate_errors():
            loaded = vips.load(data, PNG)
            check_pixel_count(loaded.width * loaded.height, max_pixels)
            image = DecodedImage([vips.from_vips(loaded)], PNG)
    first = _attach_metadata(image.frames[0], chunks)
    frames = [
        apply_orientation(replace(first, pixels=frame.pixels, duration_ms=frame.duration_ms))
        for frame in image.frames
    ]
    return replace(image, frames=frames)


def write(image: DecodedImage, file: BinaryIO, quality: int | None) -> None:
    """Encode a PNG file, animated if `image` has multiple frames."""
    first = image.frames[0]
    chunks = list(first.png_chunks or ())
    if first.png_chunks is not None:  # These already define the color space.
        first = replace(first, icc_profile=None)
    elif first.cicp:
        chunks.append(_make_chunk(b"cICP", bytes((*first.cicp, 0, 1))))  # RGB, full range.
    if exif := restate_exif(first):
        chunks.append(_make_chunk(b"eXIf", exif))
    if xmp := restate_xmp(first):
        chunks.append(_make_chunk(b"iTXt", _XMP_KEYWORD + bytes(4) + xmp))
    if len(image.frames) > 1:
        from tchebisr.images.codecs import pillow

        encoded = memoryview(pillow.encode(image, PNG, icc_profile=first.icc_profile))
        file.writelines((encoded[:_HEADER_BYTES], *chunks, encoded[_HEADER_BYTES:]))
    else:
        options = {"filter": "up", "compression": 4, "keep": "icc"}
        metadata = b"".join(chunks)
        vips.stream_frame(first, PNG, file, offset=_HEADER_BYTES, metadata=metadata, **options)


def _read_metadata_chunks(data: bytes) -> list[tuple[bytes, bytes]]:
    """Return the type and payload of each chunk that has no pixel data and a valid checksum."""
    chunks = []
    offset = _SIGNATURE_BYTES
    while offset + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, offset)
        if kind == b"IEND":
            break
        if kind not in (b"IDAT", b"fdAT"):
            payload = data[offset + 8 : offset + 8 + length]
            if data.startswith(_make_chunk(kind, payload), offset):
                chunks.append((kind, payload))
        offset += length + 12
    return chunks


def _make_chunk(kind: bytes, payload: bytes) -> bytes:
    return len(payload).to_bytes(4) + kind + payload + zlib.crc32(kind + payload).to_bytes(4)


def _attach_metadata(frame: Frame, chunks: list[tuple[bytes, bytes]]) -> Frame:
    copied = []
    xmp = None
    for kind, payload in chunks:
        if kind in _COLOR_CHUNKS or (kind in _TEXT_CHUNKS and not _STALE_TEXT.match(payload)):
            copied.append(_make_chunk(kind, payload))
        elif kind == b"iTXt" and payload.startswith(_XMP_KEYWORD):
            fields = payload.removeprefix(_XMP_KEYWORD)
            xmp = fields[2:].split(b"\0", 2)[-1]  # After two flags, a language and a translation.
            if fields.startswith(b"\x01"):
                xmp = zlib.decompressobj().decompress(xmp, _MAX_XMP_BYTES)
    payloads = dict(chunks)
    exif = payloads.get(b"eXIf", b"").removeprefix(EXIF_PREFIX)
    frame = replace(frame, png_chunks=tuple(copied), exif=exif, xmp=xmp)
    # The order of precedence is that of the PNG specification.
    if len(payloads.get(b"cICP", b"")) == 4:
        return attach_cicp(frame, primaries=payloads[b"cICP"][0], transfer=payloads[b"cICP"][1])
    if b"iCCP" in payloads or b"sRGB" in payloads:
        return frame
    encoding_gamma = int.from_bytes(payloads.get(b"gAMA", b"")) / _FIXED_POINT_ONE
    chromaticities = None
    if len(payloads.get(b"cHRM", b"")) == 32 and any(payloads[b"cHRM"]):
        chromaticities = [x / _FIXED_POINT_ONE for x in struct.unpack(">8I", payloads[b"cHRM"])]
    return attach_gamma(frame, 1 / encoding_gamma if encoding_gamma else None, chromaticities)
