"""TIFF layouts, sample semantics and corruption, checked by reading the output with tifffile."""

import cProfile
import pstats

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tchebisr import upscale
from tchebisr.images import decode_image_file, read_image
from tests.images.samples import make_photo, make_step_edge, upscale_file

DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"]
# The photometric interpretation and the extra samples.
SAMPLE_LAYOUTS = [
    ("minisblack", []),
    ("miniswhite", []),
    ("rgb", []),
    ("minisblack", ["unassalpha"]),
    ("rgb", ["unassalpha"]),
    ("rgb", ["unspecified"]),
    ("rgb", ["unassalpha", "unspecified"]),
    *(("minisblack", ["unspecified"] * count) for count in (1, 2, 3, 5)),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "input.tif"


def make_random_pixels(seed, shape, dtype):
    values = np.random.default_rng(seed).uniform(0, 100, shape)
    return (values - (0 if dtype.startswith("u") else 30)).astype(dtype)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    dtype=st.sampled_from(DTYPES),
    sample_layout=st.sampled_from(SAMPLE_LAYOUTS),
    size=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    is_planar=st.booleans(),
    segments=st.sampled_from([{}, {"tile": (16, 16)}, {"rowsperstrip": 3}]),
    compression=st.sampled_from([None, "zlib", "zstd", "lzw", "lzma", "packbits"]),
    has_predictor=st.booleans(),
    container=st.fixed_dictionaries({"byteorder": st.sampled_from("<>"), "bigtiff": st.booleans()}),
    scale=st.sampled_from([2, 3, 1.5]),
)
def test_any_encoding_gives_the_result_of_the_array_path(
    tmp_path_factory,
    seed,
    dtype,
    sample_layout,
    size,
    is_planar,
    segments,
    compression,
    has_predictor,
    container,
    scale,
):
    photometric, extra_samples = sample_layout
    channel_count = (3 if photometric == "rgb" else 1) + len(extra_samples)
    pixels = make_random_pixels(seed, (*size, channel_count), dtype)
    path = tmp_path_factory.mktemp("tiff") / "input.tif"
    stored = np.moveaxis(pixels, 2, 0) if is_planar else pixels
    tifffile.imwrite(
        path,
        stored if channel_count > 1 else pixels[..., 0],
        photometric=photometric,
        extrasamples=extra_samples or None,
        planarconfig=("separate" if is_planar else "contig") if channel_count > 1 else None,
        compression=compression,
        predictor=has_predictor and compression in ("zlib", "zstd", "lzw"),
        **segments,
        **container,
    )
    groups = np.split(pixels, channel_count if "unspecified" in extra_samples else 1, axis=2)
    expected = np.dstack([upscale(group, scale, "bicubic") for group in groups])
    with tifffile.TiffFile(upscale_file(path, scale=scale)) as file:
        [page] = file.pages
        actual = np.atleast_3d(page.asarray())
        assert [sample.name.lower() for sample in page.extrasamples] == extra_samples
        if page.photometric.name.lower() != photometric:
            assert photometric == "miniswhite"
            actual = np.iinfo(dtype).max - actual
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    # Inverted values round ties in the other direction.
    tolerance = 0 if photometric != "miniswhite" else 1e-3 if "float" in dtype else 1
    assert_allclose(actual.astype(float), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("compression", ["jpeg", "jpeg2000", "webp", "png", "lerc", "jpegxl"])
def test_image_codecs(path, compression):
    tifffile.imwrite(path, make_photo(40, 50), compression=compression, tile=(32, 32))
    assert np.abs(read_image(path) - make_photo(40, 50).astype(float)).mean() < 4


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_packed_samples_keep_their_values_and_range(path, bit_depth):
    pixels = make_step_edge(100, 2**bit_depth - 1, np.uint16)
    tifffile.imwrite(path, pixels, bitspersample=bit_depth)
    assert_array_equal(read_image(path), pixels, strict=True)
    assert tifffile.imread(upscale_file(path)).max() == 2**bit_depth - 1


@pytest.mark.parametrize(
    ("dtype", "opaque"), [("uint8", 255), ("uint16", 65535), ("uint32", 2**32 - 1), ("float32", 1)]
)
def test_associated_alpha_is_unpremultiplied(path, dtype, opaque):
    pixels = (np.full((4, 4, 4), (0.1, 0.2, 0.4, 0.4)) * opaque).astype(dtype)
    tifffile.imwrite(path, pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert_allclose(read_image(path)[0, 0] / opaque, (0.25, 0.5, 1, 0.4), atol=0.01)


def test_extra_band_is_not_written_as_png_alpha(path):
    tifffile.imwrite(path, make_photo(channels=4), photometric="rgb", extrasamples=["unspecified"])
    with pytest.raises(ValueError, match="PNG cannot hold 4 channels that are not color"):
        upscale_file(path, ".png")


@pytest.mark.parametrize("band_count", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "text"),
    [("int16", "-9999"), ("uint8", "0"), ("float32", "nan"), ("float32", "-3.40282346639e+38")],
)
def test_nodata_keeps_a_hard_edge_and_its_tag(path, dtype, text, band_count):
    nodata = np.array(float(text)).astype(dtype)
    pixels = np.full((band_count, 16, 16), 200, dtype)
    pixels[-1, :5, :7] = nodata
    options = {"planarconfig": "separate"} if band_count > 1 else {}
    tifffile.imwrite(path, pixels.squeeze(), extratags=[(42113, "s", 0, text)], **options)
    with tifffile.TiffFile(upscale_file(path)) as file:
        expected = np.moveaxis(pixels, 0, 2).repeat(2, axis=0).repeat(2, axis=1)
        assert_array_equal(np.atleast_3d(file.asarray()), expected)
        assert file.pages.first.tags["GDAL_NODATA"].value == text


@pytest.mark.parametrize("options", [{"imagej": True}, {}, {"ome": True}], ids=str)
def test_stack_keeps_its_axes(path, options):
    stack = make_random_pixels(0, (2, 5, 6, 7), "uint16")
    is_single_ifd = "ome" not in options
    tifffile.imwrite(path, stack, truncate=is_single_ifd, metadata={"axes": "TZYX"}, **options)
    with tifffile.TiffFile(upscale_file(path, scale=3)) as file:
        assert file.series[0].axes == "TZYX"
        assert_array_equal(file.asarray()[..., 1::3, 1::3], stack)


def test_page_extracted_from_an_imagej_stack(path):
    description = "ImageJ=1.54\nimages=5\nslices=5\nunit=um\n"
    tifffile.imwrite(path, make_photo(channels=1), description=description, metadata=None)
    with tifffile.TiffFile(upscale_file(path)) as file:
        assert file.imagej_metadata == {"ImageJ": 1.54, "unit": "um"}


def test_thumbnails_pyramid_levels_and_masks_are_not_frames(path):
    with tifffile.TiffWriter(path, kind="generic") as writer:
        writer.write(make_photo(6, 8), subfiletype=1)
        writer.write(make_photo(), subifds=1)
        writer.write(make_photo(12, 16), subfiletype=1)
        writer.write(np.ones((24, 32), bool), subfiletype=4, photometric="mask")
    [frame] = decode_image_file(path).frames
    assert_array_equal(frame.pixels, make_photo())


def test_function_calls_are_linear_in_the_page_count(path):
    def count_calls(page_count):
        tifffile.imwrite(path, np.ones((page_count, 8, 8), np.uint16), metadata=None)
        with cProfile.Profile() as profile:
            assert len(decode_image_file(path).frames) == page_count
        return pstats.Stats(profile).total_calls

    count_calls(200)  # imports the codec
    assert count_calls(2000) < 15 * count_calls(200)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"imagej": True, "truncate": True},
        {"truncate": True},
        {"ome": True},
        {"compression": "lzw"},
        {"compression": "packbits", "tile": (16, 16)},
        {"compression": "jpeg"},
    ],
    ids=str,
)
@pytest.mark.parametrize("retained_fraction", [0.5, 0.9])
def test_truncated_stack_is_rejected(path, options, retained_fraction):
    tifffile.imwrite(path, make_random_pixels(0, (6, 32, 32), "uint8"), **options)
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * retained_fraction)])
    with pytest.raises(ValueError, match=r"input\.tif: "):
        decode_image_file(path)


@pytest.mark.parametrize("compression", ["zstd", "zlib", "lzw", "packbits", "jpeg"])
@pytest.mark.parametrize("remaining_fraction", [0, 0.7])
def test_incomplete_tile_is_rejected(path, compression, remaining_fraction):
    tifffile.imwrite(path, make_photo(64, 64), compression=compression, tile=(32, 32))
    with tifffile.TiffFile(path, mode="r+") as file:
        first, *others = file.pages.first.databytecounts
        file.pages.first.tags["TileByteCounts"].overwrite(
            [int(first * remaining_fraction), *others]
        )
    with pytest.raises(ValueError, match=r"input\.tif: "):
        decode_image_file(path)


def test_sparse_geotiff_tile_is_nodata(path):
    tiles = iter([np.full((16, 16), 5, np.int16), None])
    options = {"shape": (16, 32), "dtype": "int16", "tile": (16, 16)}
    tifffile.imwrite(path, tiles, extratags=[(42113, "s", 0, "-1")], **options)
    assert_array_equal(read_image(path), make_step_edge(5, -1, np.int16, (16, 32)))


def test_nan_is_missing_data_in_an_imagej_file(path):
    pixels = make_step_edge(np.nan, 3, np.float32)
    tifffile.imwrite(path, pixels, imagej=True)
    assert_array_equal(tifffile.imread(upscale_file(path)), pixels.repeat(2, 0).repeat(2, 1))


def test_one_file_of_a_multi_file_ome_data_set(path):
    tifffile.imwrite(path, make_photo(channels=1), ome=True)
    other = '<TiffData FirstZ="1"><UUID FileName="other.tif">urn:uuid:2</UUID></TiffData></Pixels>'
    description = tifffile.tiffcomment(path).replace('SizeZ="1"', 'SizeZ="2"')
    tifffile.tiffcomment(path, description.replace("</Pixels>", other))
    description = tifffile.tiffcomment(upscale_file(path))
    assert 'SizeX="64"' in description and "other.tif" in description


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_orientation_resolution_and_text_tags(path, dtype):
    tags = [(274, "H", 1, 6), (700, "B", 4, b"<x/>"), (33432, "s", 0, "© Zoë".encode())]
    pixels = make_photo(channels=1, dtype=dtype)
    options = {"description": "sample 7", "metadata": None, "resolution": (100, 200)}
    options["subfiletype"] = 2  # A page of a scanned document.
    tifffile.imwrite(path, pixels, extratags=tags, **options)
    with tifffile.TiffFile(upscale_file(path)) as file:
        page = file.pages.first
        assert_array_equal(page.asarray(), upscale(np.rot90(pixels, -1), 2, "bicubic"))
        assert (page.description, page.resolution) == ("sample 7", (200, 100))
        assert [page.tags.valueof(code) for code in (274, 700, 33432)] == [None, b"<x/>", "© Zoë"]


def test_uint64(path):
    tifffile.imwrite(path, np.full((4, 4), 2**40, np.uint64))
    assert_array_equal(
        tifffile.imread(upscale_file(path)), np.full((8, 8), 2**40, np.uint64), strict=True
    )
