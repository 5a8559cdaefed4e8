"""Training on a GPU: the CUDA graph against eager steps, synchronization, overflow, resuming."""

import math
import warnings

import pytest
import torch
from torch import nn

from tchebisr import distributed, load
from tchebisr.training import step as step_module
from tchebisr.training import train
from tchebisr.training.trainer import prepare_run
from tests.training.samples import draw_images, interrupt_after_checkpoint, make_settings

pytestmark = [
    pytest.mark.device,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

# The default architectures, so that these tests and the benchmark compile the same kernels.
CASES = {
    "compact": ("compact", {}),
    "compact-float32": ("compact", {"mixed_precision": False, "degradation": "scan"}),
    "ttdsr": ("ttdsr", {}),
    "ttdsr-paper": ("ttdsr", {"recipe": "paper", "degradation": "mixed"}),
}


@pytest.fixture(autouse=True)
def deterministic_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def make_case_settings(case, output, **options):
    method, case_options = CASES[case]
    defaults = {"config": {}, "batch": 8, "crop": 48}
    return make_settings(method, draw_images(), output, **defaults | case_options | options)


def prepare_step(case, output, **options):
    settings = make_case_settings(case, output, **options)
    run = prepare_run(settings, distributed.resolve_device("cuda"))
    return run, step_module.make_training_step(run.recipe, run.state)


def run_steps(case, output, step_count, **options):
    run, step = prepare_step(case, output, **options)
    losses = [step.run(index, run.recipe.schedule(index, 0.02)) for index in range(step_count)]
    return torch.stack(losses), run.model.state_dict()


@pytest.mark.parametrize("case", CASES)
def test_replay_is_bit_exact_with_the_uncaptured_step(case, tmp_path, monkeypatch):
    actual = run_steps(case, tmp_path / "model", 24)
    monkeypatch.setattr(step_module, "_WARMUP_STEP_COUNT", math.inf)
    torch.testing.assert_close(actual, run_steps(case, tmp_path / "model", 24), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_graphed_losses_match_the_eager_optimizer(case, tmp_path):
    """From the sixth loss on they differ, because the graph updates its eigenbases later."""
    actual, _ = run_steps(case, tmp_path / "model", 5)
    expected, _ = run_steps(case, tmp_path / "model", 5, cuda_graph=False)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_ordinary_step_does_not_synchronize(case, tmp_path):
    _, step = prepare_step(case, tmp_path / "model")
    assert isinstance(step, step_module.GraphedTrainingStep)
    for index in range(10):
        step.run(index, 1e-3)
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses = [step.run(index, 1e-3) for index in range(10, 19)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(set(torch.stack(losses).tolist())) == len(losses)


@pytest.mark.parametrize("case", ["compact", "ttdsr", "ttdsr-paper"])
def test_replay_skips_overflowed_steps(case, tmp_path):
    run, _ = prepare_step(case, tmp_path / "model")
    run.recipe.initial_loss_scale = 2.0**60
    step = step_module.make_training_step(run.recipe, run.state)
    initial_weights = {key: value.clone() for key, value in run.model.state_dict().items()}
    for index in range(4):
        step.run(index, 1e-3)
    torch.testing.assert_close(run.model.state_dict(), initial_weights, rtol=0, atol=0)
    step.store_state(run.state)
    assert run.state.scaler_state["scale"] == 2.0**56
    for index in range(4, 80):
        step.run(index, 1e-3)
    for key, value in run.model.state_dict().items():
        assert value.isfinite().all()
        assert not torch.equal(value, initial_weights[key])


@pytest.mark.parametrize("case", ["compact", "ttdsr", "ttdsr-paper"])
def test_resume_is_bit_exact(case, tmp_path):
    settings = make_case_settings(case, tmp_path / "resumed", steps=100, checkpoint_seconds=1e-9)
    with interrupt_after_checkpoint(40):
        train(settings, "cuda")
    assert load(settings.checkpoint).record["progress"]["step"] == 40
    actual = train(settings, "cuda").model
    expected = train(make_case_settings(case, tmp_path / "whole", steps=100), "cuda").model
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["compact", "ttdsr"])
def test_graphed_run_learns_as_much_as_an_eager_run(case, tmp_path):
    options = {"steps": 300, "degradation": "bicubic"}
    graphed = train(make_case_settings(case, tmp_path / "graphed", **options), "cuda")
    eager = train(make_case_settings(case, tmp_path / "eager", cuda_graph=False, **options), "cuda")
    assert eager.psnr - eager.bicubic > 1
    assert graphed.psnr > eager.psnr - 0.5
    # Validation must see the replayed updates, not cached weights.
    settings = make_case_settings(case, tmp_path / "scored", steps=0, degradation="bicubic")
    dataset = prepare_run(settings, torch.device("cpu")).dataset
    stored_psnr = dataset.compute_validation_psnr(load(tmp_path / "graphed"))
    assert stored_psnr == pytest.approx(graphed.psnr, abs=0.05)


def test_gpu_checkpoint_resumes_on_the_cpu(tmp_path):
    settings = make_case_settings("compact", tmp_path / "model", steps=42, checkpoint_seconds=1e-9)
    with interrupt_after_checkpoint(40):
        train(settings, "cuda")
    assert settings.checkpoint.exists()
    assert train(settings, "cpu").model.record["steps"] == 42


def test_serf_and_modules_train_eagerly(tmp_path):
    serf = train(make_settings("serf", draw_images(), tmp_path / "serf", steps=6), "cuda")
    assert serf.psnr > serf.bicubic
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.PixelShuffle(2))
    module.scale = 2
    settings = make_settings(
        module,
        draw_images(),
        tmp_path / "module",
        steps=60,
        learning_rate=0.03,
        mixed_precision=True,
    )
    result = train(settings, "cuda")
    assert result.psnr > result.start + 1
