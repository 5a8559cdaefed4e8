"""The graphed step on the CPU, where calling the function stands in for capture and replay."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tchebisr.training import capturable_optimizer, train
from tchebisr.training import step as step_module
from tchebisr.training.recipes import base
from tchebisr.training.trainer import prepare_run
from tests.training.samples import (
    assert_same_weights,
    draw_images,
    interrupt_after_checkpoint,
    make_settings,
)

# On a GPU these read device memory on the host, copy host data, or consume random numbers.
UNCAPTURABLE_OPERATORS = ("_local_scalar_dense", "nonzero", "equal", "lift_fresh", "_eigh", "rand")


class OperatorRecorder(TorchDispatchMode):
    """Records what a graph freezes: the operators, their scalar arguments and the shapes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "profiler":
            self.calls.append(
                (str(func), tree_map_only(torch.Tensor, lambda x: x.shape, (args, kwargs)))
            )
        return func(*args, **(kwargs or {}))


class UncapturedFunction:
    def __init__(self, device):
        self.recordings = None

    def run(self, function):
        if self.recordings is None:
            return function()
        with OperatorRecorder() as recorder:
            output = function()
        self.recordings.append(recorder.calls)
        return output


@pytest.fixture(autouse=True)
def emulate_cuda_graph(monkeypatch):
    monkeypatch.setattr(base, "should_use_cuda_graph", lambda settings, _: settings.cuda_graph)
    monkeypatch.setattr(step_module, "CapturedFunction", UncapturedFunction)
    monkeypatch.setattr(step_module.GraphedTrainingStep, "sync_interval", 4)


def prepare_step(method, output, loss_scale=None, **options):
    run = prepare_run(
        make_settings(method, draw_images(2, 48), output, **options), torch.device("cpu")
    )
    run.recipe.initial_loss_scale = loss_scale
    return run, step_module.make_training_step(run.recipe, run.state)


def list_persistent_tensors(run, step):
    states = run.recipe.optimizer.state.values()
    optimizer_tensors = [tensor for state in states for tensor in state.values()]
    return [*run.model.parameters(), *optimizer_tensors, *step._static_inputs]


@pytest.mark.parametrize(
    ("method", "degradation"),
    [("compact", "mixed"), ("compact", "bicubic"), ("ttdsr", "bicubic"), ("ttdsr", "scan")],
)
def test_step_satisfies_the_capture_rules(tmp_path, method, degradation):
    run, step = prepare_step(method, tmp_path / "model", loss_scale=8.0, degradation=degradation)
    step.run(0, 0.01)
    tensors = list_persistent_tensors(run, step)
    step._graph.recordings = []
    for index in range(1, 7):  # An eigendecomposition follows the fifth step.
        step.run(index, 0.01 / index)
    first_calls, *later_calls = step._graph.recordings
    assert all(calls == first_calls for calls in later_calls)
    assert [name for name, _ in first_calls if any(x in name for x in UNCAPTURABLE_OPERATORS)] == []
    addresses = [tensor.data_ptr() for tensor in list_persistent_tensors(run, step)]
    assert addresses == [tensor.data_ptr() for tensor in tensors]


@pytest.mark.parametrize("method", ["compact", "ttdsr"])
def test_graphed_step_matches_the_eager_step(tmp_path, method):
    runs = []
    for cuda_graph in (True, False):
        run, step = prepare_step(method, tmp_path / "model", loss_scale=8.0, cuda_graph=cuda_graph)
        losses = [step.run(index, 0.01 * (index + 1)) for index in range(4)]
        runs.append((losses, run.model.state_dict()))
    torch.testing.assert_close(*runs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("max_host_size", [0, 512])
def test_eigenbases_are_those_of_the_previous_update(tmp_path, monkeypatch, max_host_size):
    monkeypatch.setattr(capturable_optimizer, "_MAX_HOST_EIGH_SIZE", max_host_size)
    run, step = prepare_step("compact", tmp_path / "model")
    for index in range(5):
        step.run(index, 0.01)
    state = run.recipe.optimizer.state[run.model.body[0].weight]
    covariance = state["left_covariance"].clone()
    for index in range(5, 10):
        assert torch.equal(state["left_eigenvectors"], torch.eye(len(covariance)))
        step.run(index, 0.01)
    eigenvectors = state["left_eigenvectors"]
    rotated = eigenvectors.T @ covariance @ eigenvectors / covariance.norm()
    torch.testing.assert_close(rotated, rotated.diagonal().diag(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_overflowed_step_is_skipped_and_halves_the_loss_scale(tmp_path, cuda_graph):
    run, step = prepare_step("compact", tmp_path / "model", loss_scale=8.0, cuda_graph=cuda_graph)
    step.run(0, 0.01)
    optimizer_state = run.recipe.optimizer.state[run.model.inverse.weight]
    tensors = [
        *run.model.parameters(),
        *(optimizer_state[x] for x in ("step", "exp_avg", "exp_avg_sq")),
    ]
    expected = [tensor.clone() for tensor in tensors]
    with run.model.pointwise.weight.register_hook(lambda gradient: gradient * torch.inf):
        step.run(1, 0.01)
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    step.store_state(run.state)
    assert run.state.scaler_state["scale"] == 4
    step.run(2, 0.01)
    for actual, previous in zip(tensors, expected, strict=True):
        assert actual.isfinite().all()
        assert not torch.equal(actual, previous)


@pytest.mark.parametrize("method", ["compact", "ttdsr"])
def test_graphed_run_resumes_bit_exactly(tmp_path, method):
    images = draw_images(2, 48)
    settings = make_settings(
        method, images, tmp_path / "resumed", steps=14, checkpoint_seconds=1e-9
    )
    with interrupt_after_checkpoint(8):
        train(settings)
    assert settings.checkpoint.exists()
    expected = train(make_settings(method, images, tmp_path / "whole", steps=14)).model
    actual = train(settings).model
    assert_same_weights(actual, expected)
    assert actual.record["history"][0]["loss"] == expected.record["history"][0]["loss"]
