"""SOAP for a training step that is replayed as a CUDA graph."""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, override

import torch
from torch import Tensor

from tchebisr.training.optimizer import (
    SIDES,
    SOAP,
    Group,
    State,
    compute_eigenvectors,
    compute_update,
    get_covariances,
    is_eigenbasis_due,
    set_eigenbases,
)

_STREAM_COUNT = 5  # Each allocates a cuBLAS workspace.
_MAX_HOST_EIGH_SIZE = 512  # The GPU decomposes larger covariances, which stalls the steps.


class CapturableSOAP(SOAP):
    """SOAP whose `step` never reads device memory on the host, for capture in a CUDA graph.

    Every parameter must have a gradient in every step, and all groups must share `betas`,
    `precondition_frequency` and one `lr`, a tensor on the device. The caller runs
    `update_eigenbases` after each step.
    """

    # `GradScaler.step` then sets `found_inf`, in place of reading it to decide whether to step.
    # The caller must have called `GradScaler.unscale_`.
    _step_supports_amp_scaling = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _, parameter = next(self._iterate_parameters())
        self._device = parameter.device
        self._device_module = torch.get_device_module(self._device)
        self._side_streams = [
            self._device_module.Stream(self._device) for _ in range(_STREAM_COUNT)
        ]
        self._executor = ThreadPoolExecutor(1)
        self._decompositions: list[tuple[State, str, Future[Tensor]]] = []

    @override
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        first_group, first_parameter = next(self._iterate_parameters())
        beta1, beta2 = first_group["betas"]
        found_inf = getattr(self, "found_inf", None)
        has_overflow = None if found_inf is None else found_inf != 0
        # A skipped step has zero gradients and zero weights in every moving average. It only
        # multiplies the covariances by `beta2`, which leaves their eigenvectors unchanged.
        increment = first_parameter.new_ones(()) if has_overflow is None else 1.0 * ~has_overflow
        weights = (increment * (1 - beta1), increment * (1 - beta2))
        step = (self.state[first_parameter].get("step", 0) + increment).clamp(min=1)
        learning_rate = first_group["lr"] * increment
        step_size = learning_rate * (1 - beta2**step).sqrt() / (1 - beta1**step)

        def update_parameter(group: Group, parameter: Tensor) -> None:
            gradient = parameter.grad
            assert gradient is not None
            if has_overflow is not None:
                gradient.masked_fill_(has_overflow, 0)
            gradient = self._accumulate_covariances(group, parameter, gradient)
            self.state[parameter]["step"].add_(increment)
            update = compute_update(self.state[parameter], gradient, *weights, group["eps"])
            if group["weight_decay"]:
                parameter.addcmul_(parameter, learning_rate, value=-group["weight_decay"])
            parameter.addcmul_(update.view(parameter.shape), step_size, value=-group["lr_scale"])

        # Each kernel occupies a few multiprocessors, so the graph gets parallel branches.
        main_stream = self._device_module.current_stream(self._device)
        for stream in self._side_streams:
            stream.wait_stream(main_stream)
        for entry, stream in zip(self._iterate_parameters(), itertools.cycle(self._side_streams)):
            with self._device_module.stream(stream):
                update_parameter(*entry)
        for stream in self._side_streams:
            main_stream.wait_stream(stream)

    @torch.no_grad()
    def update_eigenbases(self, step_count: int) -> None:
        """If it is due, switch to the eigenbases of the previous call, and start the next ones.

        A host thread computes them during the steps in between. The delay is a number of steps,
        so the result does not depend on timing.
        """
        if not is_eigenbasis_due(self.param_groups[0], step_count):
            return
        self._collect_eigenvectors()
        for state in self.state.values():
            keys = {side: f"next_{side}_eigenvectors" for side in SIDES}
            set_eigenbases(state, {side: state.pop(k) for side, k in keys.items() if k in state})
            for side, covariance in get_covariances(state).items():
                if len(covariance) > _MAX_HOST_EIGH_SIZE:
                    state[keys[side]] = compute_eigenvectors(covariance)
                else:
                    self._decompositions.append((state, keys[side], self._submit_eigh(covariance)))

    @override
    def state_dict(self) -> dict[str, Any]:
        self._collect_eigenvectors()
        return super().state_dict()

    @override
    def _make_step_counter(self, parameter: Tensor) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device=parameter.device)

    def _submit_eigh(self, covariance: Tensor) -> Future[Tensor]:
        # A non-blocking copy from a GPU is pinned, so the copy back does not block either.
        buffer = covariance.to("cpu", non_blocking=True, copy=True)
        copy_event = self._device_module.Event()
        copy_event.record(self._device_module.current_stream(self._device))

        def decompose_in_place() -> Tensor:
            copy_event.synchronize()
            return buffer.copy_(compute_eigenvectors(buffer))

        return self._executor.submit(decompose_in_place)

    def _collect_eigenvectors(self) -> None:
        for state, key, future in self._decompositions:
            state[key] = future.result().to(self._device, non_blocking=True)
        self._decompositions.clear()
