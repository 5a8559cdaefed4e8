import errno
import io
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tchebisr import atomic
from tchebisr.atomic import atomic_file, atomic_path
from tchebisr.images.decoded import DecodedImage, Frame
from tchebisr.images.io import encode_image_file


@pytest.fixture(params=["unnamed", "named"])
def temporary_file_kind(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_atomic_path_keeps_the_suffix_and_replaces_the_target_on_exit(tmp_path):
    target = tmp_path / "model.bin"
    target.write_text("old")
    with atomic_path(target) as temporary:
        temporary.write_text("new")
        assert (temporary.suffix, target.read_text()) == (".bin", "old")
    assert target.read_text() == "new"
    assert list(tmp_path.iterdir()) == [target]


def test_atomic_file_has_default_permissions_and_allows_the_longest_name(
    tmp_path, temporary_file_kind
):
    target = tmp_path / ("x" * 251 + ".png")
    reference = tmp_path / "reference"
    reference.touch()
    with atomic_file(target) as file:
        file.write(b"complete")
    assert target.read_bytes() == b"complete"
    assert target.stat().st_mode == reference.stat().st_mode
    assert len(list(tmp_path.iterdir())) == 2


def test_exception_keeps_the_old_file(tmp_path, temporary_file_kind):
    target = tmp_path / "a.png"
    target.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_file(target) as file:
        file.write(b"partial")
        raise KeyboardInterrupt
    assert target.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [target]


def test_sigkill_leaves_no_file(tmp_path):
    if (probe := atomic._open_unnamed_file(tmp_path)) is None:
        pytest.skip("this file system has no unnamed files")
    probe.close()
    script = """if True:
        import os, pathlib, signal, sys
        from tchebisr.atomic import atomic_file
        with atomic_file(pathlib.Path(sys.argv[1])) as file:
            file.write(bytes(100_000))
            os.kill(os.getpid(), signal.SIGKILL)
    """
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "a.png"], check=False)
    assert process.returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("size_limit", [-1, 20_000], ids=["last_chunk", "early_chunk"])
def test_write_error_while_encoding_is_raised_and_keeps_the_old_file(
    tmp_path, monkeypatch, suffix, size_limit
):
    target = tmp_path / f"a{suffix}"
    pixels = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    image = DecodedImage([Frame(pixels)], None)
    encode_image_file(image, target)
    expected = target.read_bytes()

    class LimitedFile(io.FileIO):
        def write(self, data):
            if self.tell() + len(data) > size_limit % len(expected):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data)

    monkeypatch.setattr(os, "fdopen", lambda descriptor, _: LimitedFile(descriptor, "r+"))
    if atomic._open_unnamed_file(tmp_path) is None:
        pytest.skip("this file system has no unnamed files")
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        encode_image_file(image, target)
    assert target.read_bytes() == expected
    assert list(tmp_path.iterdir()) == [target]
