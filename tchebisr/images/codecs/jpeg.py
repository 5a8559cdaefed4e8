"""JPEG: pixels through libvips, and metadata as marker segments."""

import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from tchebisr.images.codecs import vips
from tchebisr.images.decoded import DecodedImage, check_pixel_count
from tchebisr.images.formats import JPEG
from tchebisr.images.metadata import EXIF_PREFIX, apply_orientation, restate_exif, restate_xmp

_DEFAULT_QUALITY = 95
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_SEQUENTIAL_HUFFMAN_FRAMES = (0xC0, 0xC1)
_START_OF_SCAN = 0xDA
_APP0 = 0xE0
_APP1 = 0xE1
_APP13 = 0xED
_APP14 = 0xEE
_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd8]")
_MAX_PAYLOAD_BYTES = 65533
_MAX_DENSITY = 65535
_READ_AHEAD_BYTES = 8  # The size of libjpeg's bit buffer.
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
_IPTC_RESOURCE = b"8BIM\x04\x04"


@dataclass(frozen=True)
class Stream:
    """A JPEG stream, split after the header of its first scan."""

    segments: list[tuple[int, bytes]]
    """The marker code and the payload of each segment."""
    scan_data: bytes

    @classmethod
    def parse(cls, data: bytes) -> "Stream":
        """Split `data`, and repair the harmless header defects that libjpeg warns about."""
        segments: list[tuple[int, bytes]] = []
        offset = 0
        # The search skips extraneous bytes between segments.
        while marker := _MARKER.search(data, offset):
            offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
            code = marker[0][1]
            payload = data[marker.end() + 2 : offset]
            if code == _START_OF_SCAN and cls(segments, b"").is_sequential:
                payload = payload[:-3] + b"\x00\x3f\x00"  # Some phones leave these fields zero.
            segments.append((code, payload))
            if code == _START_OF_SCAN:
                return cls(segments, data[offset:])
        raise ValueError("truncated JPEG data: no scan")

    @property
    def is_sequential(self) -> bool:
        """Whether this is baseline or extended JPEG with Huffman coding."""
        return any(code in _SEQUENTIAL_HUFFMAN_FRAMES for code, _ in self.segments)

    @property
    def declares_color_space(self) -> bool:
        """Whether a JFIF or Adobe segment says that the components are YCbCr."""
        adobe_transform = self.get_payload(_APP14, b"Adobe")[6:7]
        return bool(self.get_payload(_APP0, b"JFIF")) or adobe_transform == b"\x01"

    def get_payload(self, code: int, prefix: bytes) -> bytes:
        """Concatenate what follows `prefix` in the segments with marker `code`."""
        return b"".join(
            payload.removeprefix(prefix)
            for segment_code, payload in self.segments
            if segment_code == code and payload.startswith(prefix)
        )

    def serialize(self) -> bytes:
        """Return the stream as a file."""
        header = (_make_segment(code, payload) for code, payload in self.segments)
        return b"".join((_START_OF_IMAGE, *header, self.scan_data))


def read(path: Path, max_pixels: int) -> DecodedImage:
    """Decode the first image of a JPEG file. Corrupt entropy-coded data is an error."""
    stream = Stream.parse(path.read_bytes())
    with vips.translate_errors():
        image = _load_strictly(stream)
        check_pixel_count(image.width * image.height, max_pixels)
        frame = vips.from_vips(image)
    _check_scan_is_consumed(stream)
    frame = replace(frame, iptc=_extract_iptc(stream.get_payload(_APP13, _PHOTOSHOP_PREFIX)))
    chroma_subsampled = vips.get_field(image, "jpeg-chroma-subsample") == "4:2:0"
    return DecodedImage(
        [apply_orientation(frame)], JPEG, is_lossy=True, chroma_subsampled=chroma_subsampled
    )


def write(image: DecodedImage, file: BinaryIO, quality: int | None) -> None:
    """Encode a baseline JPEG file. A metadata block that exceeds one segment is omitted."""
    [frame] = image.frames
    dpi = [round(value) for value in frame.get_output_dpi() or (0, 0)]
    has_density = all(0 < value <= _MAX_DENSITY for value in dpi)
    density = struct.pack(">BHH", has_density, *(dpi if has_density else (1, 1)))
    iptc = frame.iptc and struct.pack(">HI", 0, len(frame.iptc)) + frame.iptc
    segments = []
    for code, prefix, content in (
        (_APP0, b"JFIF\0\x01\x01", density + b"\0\0"),
        (_APP1, EXIF_PREFIX, restate_exif(frame)),
        (_APP1, _XMP_PREFIX, restate_xmp(frame)),
        (_APP13, _PHOTOSHOP_PREFIX + _IPTC_RESOURCE, iptc and iptc + bytes(len(iptc) % 2)),
    ):
        if content and len(prefix + content) <= _MAX_PAYLOAD_BYTES:
            segments.append(_make_segment(code, prefix + content))
    vips.stream_frame(
        frame,
        JPEG,
        file,
        offset=len(_START_OF_IMAGE),
        metadata=b"".join(segments),
        Q=quality or _DEFAULT_QUALITY,
        subsample_mode="on" if image.chroma_subsampled else "off",
        keep="icc",
    )


def check_integrity(stream: Stream) -> None:
    """Raise ValueError if the entropy-coded data of an 8-bit lossy `stream` is corrupt.

    imagecodecs, which decodes the JPEG streams in TIFF and DICOM, ignores libjpeg's warnings.
    """
    with vips.translate_errors():
        _load_strictly(stream).avg()
    _check_scan_is_consumed(stream)


def _get_only_scan(stream: Stream) -> bytes | None:
    """Return the entropy-coded data, if `stream` is sequential and has a single scan."""
    end = _MARKER.search(stream.scan_data)
    if end is None:
        raise ValueError("truncated JPEG data: no end-of-image marker")
    is_only_scan = stream.is_sequential and end[0] == _END_OF_IMAGE
    return stream.scan_data[: end.start()].rstrip(b"\xff") if is_only_scan else None


def _load_strictly(stream: Stream) -> Any:
    """Return a libvips image whose decoding fails if the scan is invalid or ends too early."""
    if (scan := _get_only_scan(stream)) is not None:
        # Reaching the end marker is a warning, which libvips ignores in the last rows. Without
        # the marker, it is an error.
        stream = replace(stream, scan_data=scan + bytes(_READ_AHEAD_BYTES))
    return vips.load(stream.serialize(), JPEG, fail_on="warning")


def _check_scan_is_consumed(stream: Stream) -> None:
    """Detect corruption that makes the decoder complete the image before the scan ends.

    libvips stops at the last row, before libjpeg would warn. An intact scan cannot be decoded
    without its last byte, so decoding a shortened copy must fail.
    """
    if (scan := _get_only_scan(stream)) is None:
        return
    data = replace(stream, scan_data=scan.rstrip(b"\0")[:-1]).serialize()
    try:
        with vips.translate_errors():
            image = vips.load(data, JPEG)
            # Shrinking skips the inverse DCT, but would also skip a partial last row of blocks.
            if image.height % 8 == 0 and image.width >= 8:
                image = vips.load(data, JPEG, shrink=8)
            image.avg()
    except ValueError:
        return
    raise ValueError("Corrupt JPEG data: the scan has more data than the image has blocks")


def _make_segment(code: int, payload: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, code, len(payload) + 2) + payload


def _extract_iptc(resources: bytes) -> bytes | None:
    """Return the IIM records among Photoshop resources. The others include a stale thumbnail."""
    offset = 0
    while offset + 12 <= len(resources):
        name_length = resources[offset + 6]
        data_offset = offset + 6 + (name_length + 2) // 2 * 2 + 4
        length = int.from_bytes(resources[data_offset - 4 : data_offset])
        if resources.startswith(_IPTC_RESOURCE, offset):
            return resources[data_offset : data_offset + length]
        offset = data_offset + length + length % 2
    return None
