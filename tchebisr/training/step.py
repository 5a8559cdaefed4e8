"""One gradient step, run eagerly or replayed as a CUDA graph."""

import gc
from collections.abc import Callable
from typing import override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tchebisr import distributed
from tchebisr.training.capturable_optimizer import CapturableSOAP
from tchebisr.training.recipes.base import Recipe
from tchebisr.training.state import TrainState

# Eager steps before the capture. They compile the kernels and allocate the optimizer's state.
_WARMUP_STEP_COUNT = 2


class TrainingStep:
    """Owns the optimizer and the loss scaler, and restores them from `state`."""

    sync_interval = 1
    """The loop reads the losses on the host after every multiple of this many steps."""

    def __init__(self, recipe: Recipe, state: TrainState) -> None:
        self._recipe = recipe
        self._optimizer = recipe.optimizer
        self._device = recipe.sampler.dataset.device
        self._objective: nn.Module = recipe.objective
        if distributed.is_initialized():
            self._objective = DistributedDataParallel(
                recipe.objective, find_unused_parameters=recipe.may_have_unused_parameters
            )
        self._scaler = torch.amp.GradScaler(
            self._device.type,
            init_scale=recipe.initial_loss_scale or 1.0,
            enabled=recipe.initial_loss_scale is not None,
        )
        if state.scaler_state:
            self._scaler.load_state_dict(state.scaler_state)
        if state.optimizer_state:
            state_dict = self._optimizer.state_dict() | {"state": state.optimizer_state}
            self._optimizer.load_state_dict(state_dict)

    def run(self, step: int, learning_rate: float) -> Tensor:
        """Update the weights on the batch of `step`. Return this rank's loss before the update."""
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        # Seeded per step, so that dropout in a user's module repeats after a resume.
        key = [self._recipe.sampler.seed, distributed.get_rank(), step]
        seed_default_generators(int(np.random.SeedSequence(key).generate_state(1)[0]), self._device)
        return self._update_weights(*self._recipe.sampler.gather(step))

    def store_state(self, state: TrainState) -> None:
        state.optimizer_state = self._optimizer.state_dict()["state"]
        state.scaler_state = self._scaler.state_dict()

    def _update_weights(self, *sampled_tensors: Tensor) -> Tensor:
        self._optimizer.zero_grad()
        loss = self._objective(*self._recipe.sampler.transform(*sampled_tensors))
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        self._scaler.step(self._optimizer)  # It skips the update if a gradient overflowed.
        self._scaler.update()
        return loss.detach()


class GraphedTrainingStep(TrainingStep):
    """Replays the degradation, both passes, the loss scaling and the update as one CUDA graph.

    The host only gathers the crops, writes the learning rate and computes SOAP's eigenbases.
    """

    sync_interval = 40

    def __init__(self, recipe: Recipe, state: TrainState) -> None:
        super().__init__(recipe, state)
        # After `load_state_dict`, which replaces the parameter groups.
        self._learning_rate = torch.zeros((), device=self._device)
        for group in self._optimizer.param_groups:
            group["lr"] = self._learning_rate
        self._parameters = list(recipe.objective.parameters())
        self._static_inputs: list[Tensor] = []
        self._graph = CapturedFunction(self._device)

    @override
    def run(self, step: int, learning_rate: float) -> Tensor:
        sampled_tensors = self._recipe.sampler.gather(step)
        if not self._static_inputs:
            self._static_inputs = [torch.empty_like(tensor) for tensor in sampled_tensors]
        for static_input, tensor in zip(self._static_inputs, sampled_tensors, strict=True):
            static_input.copy_(tensor)
        self._learning_rate.fill_(learning_rate)
        loss = self._graph.run(lambda: self._update_weights(*self._static_inputs)).clone()
        # A replay bypasses the version counters, which caches of folded weights rely on.
        torch.autograd.graph.increment_version(self._parameters)
        if isinstance(self._optimizer, CapturableSOAP):
            self._optimizer.update_eigenbases(step + 1)
        return loss


class CapturedFunction:
    """Runs a function eagerly for the first calls, then captures it and replays the graph."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._call_count = 0
        self._graph = torch.cuda.CUDAGraph()

    def run(self, function: Callable[[], Tensor]) -> Tensor:
        """Every call must pass an equivalent function. The next call overwrites the result."""
        with torch.cuda.device(self._device):
            if self._call_count < _WARMUP_STEP_COUNT:
                # On the capture's stream, so that cuBLAS allocates that stream's workspace now.
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    self._output = function()
                torch.cuda.current_stream().wait_stream(self._stream)
            else:
                if self._call_count == _WARMUP_STEP_COUNT:
                    self._capture(function)
                self._graph.replay()
        self._call_count += 1
        return self._output

    def _capture(self, function: Callable[[], Tensor]) -> None:
        gc.collect()  # Collecting an earlier run's graph would invalidate the capture.
        try:
            # Other threads may use the GPU meanwhile, as SOAP's does.
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._output = function()
        except RuntimeError as error:
            error.add_note("The CUDA graph capture failed; cuda_graph=False trains without it.")
            raise


def make_training_step(recipe: Recipe, state: TrainState) -> TrainingStep:
    return (GraphedTrainingStep if recipe.use_cuda_graph else TrainingStep)(recipe, state)


def seed_default_generators(seed: int, device: torch.device) -> None:
    """As `torch.manual_seed`, but only for the CPU and `device`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
