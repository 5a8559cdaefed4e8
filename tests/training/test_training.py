"""Every recipe learns, and its options take effect."""

import csv
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter
from torch import nn

from tchebisr import TTDSR, CompactTTDSR, load, upscale
from tchebisr.cli.main import main
from tchebisr.evaluation import evaluate
from tchebisr.training import Settings, train
from tchebisr.training.recipes.base import compute_psnr_loss
from tests.training.samples import (
    METHODS,
    assert_same_weights,
    draw_images,
    get_gain,
    interrupt_after_checkpoint,
    make_command,
    make_settings,
    run_training,
    write_photos,
)


class UserModule(nn.Module):
    """Has dropout, running statistics, a tied weight and an unused parameter."""

    scale = 2

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(1, 8, 3, padding=1, padding_mode="replicate")
        self.alias = self.first
        self.hidden = nn.Sequential(nn.BatchNorm2d(8), nn.Dropout(0.01), nn.Conv2d(8, 4, 1))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, luma):
        detail = F.pixel_shuffle(self.hidden(self.first(luma)), 2)
        return F.interpolate(luma, scale_factor=2) + 0.1 * detail


@pytest.mark.parametrize(("method", "steps"), [("compact", 300), ("ttdsr", 150)])
@pytest.mark.parametrize("precision", ["--no-mixed-precision", "--mixed-precision"])
def test_network_learns_and_writes_a_model_and_a_log(photos, tmp_path, method, steps, precision):
    output = tmp_path / "new" / "model.safetensors"
    options = ("--scale", 3, "--steps", steps, "--degradation", "bicubic", precision)
    model = run_training(method, photos, output, *options)
    assert model.scale == 3
    assert get_gain(model) > 0.5
    names = sorted(path.name for path in output.parent.iterdir())
    assert names == [output.name, f"{output.name}.log.csv"]
    with open(f"{output}.log.csv") as file:
        *_, last_row = csv.DictReader(file)
    assert list(last_row) == ["step", "seconds", "loss", "held_out_psnr"]
    assert last_row["step"] == str(steps)
    assert float(last_row["held_out_psnr"]) == round(model.record["psnr"], 4)
    assert str(tmp_path).encode() not in output.read_bytes()


def test_ttdsr_paper_recipe_lowers_its_loss(photos, tmp_path):
    short, long = (
        run_training("ttdsr", photos, tmp_path / str(steps), "--recipe", "paper", "--steps", steps)
        for steps in (2, 60)
    )
    assert long.record["history"][-1]["loss"] < short.record["history"][-1]["loss"]
    assert long.record["psnr"] > short.record["psnr"]


def test_time_budget_ends_the_run(photos, tmp_path):
    model = run_training("ttdsr", photos, tmp_path / "model", "--minutes", 0.005, "--steps", 10**9)
    assert 0 < model.record["steps"] < 10**9


@pytest.mark.parametrize("options", [("--recipe", "paper"), ("--steps", 0), ("--steps", 20)])
def test_serf_learns_and_reports_each_stage(photos, tmp_path, capsys, options):
    model = run_training("serf", photos, tmp_path / "model", *options)
    assert get_gain(model) > 0.8
    assert len(re.findall(r"stage \d of 2: held-out PSNR \d+\.\d\d", capsys.readouterr().out)) == 2
    assert (upscale(np.full((9, 9), 77, np.uint8), model=tmp_path / "model") == 77).all()


def test_serf_options_reach_the_model(photos, tmp_path):
    options = ("--steps", 0, "--patch-size", 4, "--stride", 3, "--features", 5, "--lambda")
    weak, strong = (
        run_training("serf", photos, tmp_path / f"{x}", *options, x) for x in (0.25, 1e9)
    )
    assert (weak.weight.shape, weak.stride, weak.centroids.shape) == ((2, 8, 16, 16), 3, (2, 8, 5))
    assert strong.weight.norm() < weak.weight.norm() / 100


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("ttdsr --tail-widths 32 32", TTDSR().config),
        ("ttdsr --tail-widths 4 4 4", TTDSR(tail_widths=[4] * 3, tail_kernels=[7, 1, 1, 7]).config),
        ("compact", CompactTTDSR().config),
        ("compact --channels 5 --depth 3", {"scale": 2, "channels": 5, "depth": 3}),
    ],
)
def test_architecture_options(photos, tmp_path, options, expected):
    method, *options = options.split()
    output = tmp_path / "model"
    assert main(["train", method, str(photos), "-o", str(output), "--steps", "0", *options]) == 0
    assert load(output).config == expected


@pytest.mark.parametrize("method", METHODS)
def test_mixed_degradation_trains_a_model_that_suppresses_noise(tmp_path, method):
    images = draw_images(6, 64)
    noise = 0.5 + 0.02 * torch.randn(1, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    deviations = {}
    for degradation in ("bicubic", "mixed"):
        steps = {"compact": 200, "ttdsr": 100, "serf": 0}[method]
        output = tmp_path / degradation
        model = train(
            make_settings(method, images, output, steps=steps, degradation=degradation)
        ).model
        assert model.record["settings"]["degradation"] == degradation
        deviations[degradation] = model(noise).std()
    assert deviations["mixed"] < 0.95 * deviations["bicubic"]


@pytest.mark.parametrize(("method", "steps"), [("serf", 0), ("ttdsr", 150), ("compact", 100)])
def test_targets_of_equal_size_train_deblurring(photos, tmp_path, method, steps):
    blurred = write_photos(tmp_path / "blurred", transform=lambda x: gaussian_filter(x, 1.0))
    output = tmp_path / "model"
    model = run_training(method, blurred, output, "--targets", photos, "--steps", steps)
    assert model.scale == 1
    assert get_gain(model) > 1
    assert main(["eval", str(blurred), "--targets", str(photos), "--model", str(output)]) == 0


@pytest.mark.parametrize(
    ("method", "init"), [("compact", "ttdsr-tiny-bicubic"), ("ttdsr", "ttdsr"), ("serf", "serf")]
)
def test_fine_tuning_on_16_bit_scans_prints_both_gains(tmp_path, capsys, method, init):
    scans = write_photos(tmp_path / "scans", transform=lambda x: x.astype(np.uint16) * 16)
    options = ("--init", init, "--scale", 3, "--steps", 5)
    model = run_training(method, scans, tmp_path / "model", *options)
    pattern = r"\+\d\.\d\d dB over bicubic, [+-]\d\.\d\d dB over the starting"
    assert re.search(pattern, capsys.readouterr().out)
    assert get_gain(model) > 1
    assert not torch.equal(next(model.parameters()), next(load(init, 3).parameters()))


@pytest.mark.parametrize(("method", "name"), [("compact", "ttdsr-tiny"), ("ttdsr", "ttdsr")])
def test_init_transfers_weights_to_another_scale(photos, tmp_path, method, name):
    x5 = run_training(method, photos, tmp_path / "x5", "--init", name, "--scale", 5, "--steps", 0)
    options = ("--init", tmp_path / "x5", "--scale", 3, "--steps", 0)
    x3 = run_training(method, photos, tmp_path / "x3", *options)
    assert (x5.scale, x3.scale) == (5, 3)
    assert x3.record["init"]["settings"]["init"] == name
    expected = load(name).state_dict()
    if method == "compact":
        expected["inverse.weight"] = x3.inverse.weight
        assert abs(get_gain(x3)) < 1
    torch.testing.assert_close(x3.state_dict(), expected)


@pytest.mark.parametrize(
    ("init", "expected"), [("ttdsr-medical", "scan"), ("ttdsr-tiny-bicubic", "bicubic")]
)
def test_fine_tuning_keeps_the_degradation_of_init(tmp_path, init, expected):
    for name in ("first", "second"):
        options = {"init": init, "steps": 2.0, "checkpoint_seconds": 0}
        settings = make_settings("compact", draw_images(2, 48), tmp_path / name, **options)
        with interrupt_after_checkpoint(1):
            train(settings)
        assert train(settings).model.record["settings"]["degradation"] == expected
        init = settings.output


def test_module_trains_in_place_and_its_file_restores_it(tmp_path):
    images = draw_images()
    module = UserModule()
    result = train(make_settings(module, images, tmp_path / "model", steps=150, learning_rate=0.02))
    assert result.model is module
    assert result.psnr > result.start + 3
    restored = UserModule()
    restored.load_state_dict(safetensors.torch.load_file(tmp_path / "model"))
    assert evaluate(restored, images) == evaluate(module, images)
    assert restored.training


def test_module_resumes_bit_exactly(tmp_path):
    def run(name):
        options = {"steps": 12, "checkpoint_seconds": 1e-9 if name == "resumed" else 60}
        return train(make_settings(UserModule(), draw_images(), tmp_path / name, **options)).model

    with interrupt_after_checkpoint(7):
        run("resumed")
    assert (tmp_path / "resumed.checkpoint").exists()
    assert_same_weights(run("resumed"), run("whole"))


def test_only_an_unmodified_model_is_written_as_a_model_file(tmp_path):
    class Ablation(CompactTTDSR):
        def layers(self, luma):
            return 0.9 * super().layers(luma)

    classes = {"original": CompactTTDSR, "subclass": Ablation, "deepened": CompactTTDSR}
    for name, model_class in classes.items():
        model = model_class(channels=4, depth=1)
        if name == "deepened":
            model.body.append(nn.Conv2d(4, 4, 3, bias=False))
        train(make_settings(model, draw_images(), tmp_path / name, steps=2))
    assert load(tmp_path / "original").record["steps"] == 2
    for name in ("subclass", "deepened"):
        with pytest.raises(ValueError, match="not a tchebisr model"):
            load(tmp_path / name)


def test_module_with_another_output_size_is_rejected(tmp_path):
    module = nn.Conv2d(1, 1, 1)
    with pytest.raises(TypeError, match="scale"):
        make_settings(module, draw_images(), tmp_path / "model")
    module.scale = 2
    with pytest.raises(ValueError, match=r"must map shape \(1, 1, 48, 48\) to \(1, 1, 96, 96\)"):
        train(make_settings(module, draw_images(), tmp_path / "model"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "srcnn"}, "method must be"),
        ({"recipe": "paper"}, "recipe must be default"),
        ({"steps": -1}, "steps must be"),
        ({"batch": 0}, "batch must be"),
        ({"scale": 1.5}, "scale must be a positive int"),
        ({"minutes": 0}, "minutes must be"),
        ({"degradation": "jpeg"}, "degradation must be"),
        ({"degradation": "mixed", "targets": "targets"}, "cannot be combined with targets"),
        ({"validation_targets": "targets"}, "validation_targets"),
        ({"init": "ttdsr-tiny", "config": {"depth": 2}}, "depth must not be given"),
        ({"scale": 1}, "scale=1 requires targets"),
        ({"init": "bicubic"}, "init must be a compact model"),
        ({"method": "serf", "init": "serf", "scale": 5}, "init must be a model for scale 5"),
    ],
)
def test_library_errors_name_parameters(tmp_path, options, message):
    arguments = {"method": "compact", "folders": draw_images(1), "output": tmp_path / "model"}
    with pytest.raises(ValueError, match=message) as error:
        train(Settings(**arguments | options))
    assert "--" not in str(error.value)
    assert not list(tmp_path.iterdir())


def test_command_errors_are_one_line_and_overwrite_nothing(photos, tmp_path, capsys):
    existing = tmp_path / "existing"
    existing.write_text("content")
    for name in ("empty", "corrupt"):
        (tmp_path / name).mkdir()
    (tmp_path / "corrupt" / "0.png").write_text("text")
    output = tmp_path / "model"
    for command, message in [
        (make_command("ttdsr", photos, existing), "--overwrite"),
        (make_command("ttdsr", photos, photos), "output must be a file name"),
        (make_command("ttdsr", tmp_path / "empty", output), "no images"),
        (make_command("ttdsr", tmp_path / "corrupt", output), "0.png"),
        (make_command("ttdsr", photos, output, "--validation", tmp_path / "missing"), "missing"),
        (make_command("ttdsr", photos, output, "--init", "serf"), "must be a ttdsr model"),
        (make_command("ttdsr", photos, output, "--scale", 1), "--targets"),
        (make_command("serf", photos, output, "--stride", 9), "patch_size"),
        (make_command("serf", photos, output, "--device", "abacus"), "--device abacus"),
    ]:
        assert main(command) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert existing.read_text() == "content"


def test_psnr_loss_is_the_rms_error_with_the_gradient_of_the_psnr():
    torch.manual_seed(0)
    levels = torch.tensor([0.0, 3.0, 30.0], dtype=torch.float64).view(3, 1, 1, 1)
    prediction = (levels / 255 * torch.randn(3, 1, 8, 8)).requires_grad_()
    loss = compute_psnr_loss(prediction, torch.zeros_like(prediction))
    variances = prediction.square().mean((1, 2, 3)) + 2 / 255**2
    torch.testing.assert_close(loss, variances.sqrt().mean())
    (actual,) = torch.autograd.grad(loss, prediction)
    (expected,) = torch.autograd.grad(variances.log10().mean(), prediction)
    torch.testing.assert_close(actual / actual.norm(), expected / expected.norm())
