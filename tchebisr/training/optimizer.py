"""SOAP: Adam in the eigenbasis of the gradient's row and column covariances.

Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, override

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

SIDES = ("left", "right")
# The covariances change fastest at the start, so these steps also update the eigenbases.
_EARLY_EIGENBASIS_STEPS = (5, 10, 20, 40, 80, 160)

type Group = dict[str, Any]
type State = dict[str, Tensor]


class SOAP(torch.optim.Optimizer):
    """The SOAP optimizer, for any model.

    A parameter of shape (M, ...) is treated as a matrix of M rows, and a single filter of shape
    (1, C, ...) as a matrix of C rows. Parameters with fewer than two dimensions get AdamW's update.
    Parameters without a gradient are skipped. The state of float16 and bfloat16 parameters is
    float32. Every argument but `params` can also be set for one parameter group.

    Args:
        params: Real floating-point parameters, or parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first moment, and of the second moment and the covariances.
        eps: Added to the square root of the second moment.
        weight_decay: Decoupled weight decay: a step multiplies weights by `1 - lr * weight_decay`.
        precondition_frequency: The number of steps between eigendecompositions.
        max_precondition_dim: A side of a matrix that is longer than this is not rotated, since its
            covariance takes quadratic memory and cubic time. 0 gives AdamW.
        lr_scale: A factor on the update, which schedulers and weight decay do not see. It adapts
            one learning rate to groups whose weights differ in magnitude.

    Raises:
        ValueError: An argument is out of range.
        TypeError: A parameter is complex.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.95, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        precondition_frequency: int = 40,
        max_precondition_dim: float = 2048,
        lr_scale: float = 1.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "precondition_frequency": precondition_frequency,
            "max_precondition_dim": max_precondition_dim,
            "lr_scale": lr_scale,
        }
        super().__init__(params, defaults)

    @override
    def add_param_group(self, param_group: Group) -> None:
        _check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        if any(parameter.is_complex() for parameter in param_group["params"]):
            self.param_groups.pop()
            raise TypeError("SOAP: params must be real, got a complex parameter")

    def set_preconditioner(self, parameter: Tensor, preconditioner: Tensor) -> None:
        """Optimize a parameter in fixed coordinates, such as those that whiten its input.

        Call this before the first step.

        Args:
            parameter: A parameter of this optimizer, viewed as a matrix (M, D).
            preconditioner: (K, D). The rows of an update are linear combinations of its rows. With
                shape (..., K, D), `parameter` is a batch (..., M, D), and is not rotated.
        """
        dtype = _get_state_dtype(parameter)
        preconditioner = preconditioner.to(parameter.device, dtype).contiguous()
        self.state[parameter]["preconditioner"] = preconditioner

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class casts the state to each parameter's dtype, so it only loads the groups.
        stored_states = state_dict["state"]
        super().load_state_dict(state_dict | {"state": {}})
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        for index, (_, parameter) in zip(indices, self._iterate_parameters(), strict=True):
            for key, tensor in stored_states.get(index, {}).items():
                if key == "step":
                    tensor = self._make_step_counter(parameter).copy_(tensor)
                else:
                    tensor = tensor.to(parameter.device, _get_state_dtype(parameter), copy=True)
                self.state[parameter][key] = tensor

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: Recomputes the loss and the gradients, and returns the loss.

        Returns:
            The result of `closure`, or None.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group, parameter in self._iterate_parameters():
            if parameter.grad is not None and parameter.numel():
                # Autocast would round the matrix products of the update.
                with torch.no_grad(), torch.autocast(parameter.device.type, enabled=False):
                    self._update_parameter(group, parameter, parameter.grad.to_dense())
        return loss

    def _iterate_parameters(self) -> Iterator[tuple[Group, Tensor]]:
        return ((group, parameter) for group in self.param_groups for parameter in group["params"])

    def _make_step_counter(self, parameter: Tensor) -> Tensor:
        return torch.zeros((), dtype=torch.int64, device="cpu")

    def _update_parameter(self, group: Group, parameter: Tensor, gradient: Tensor) -> None:
        beta1, beta2 = group["betas"]
        state = self.state[parameter]
        gradient = self._accumulate_covariances(group, parameter, gradient)
        step = int(state["step"].add_(1))
        if is_eigenbasis_due(group, step):
            covariances = get_covariances(state).items()
            set_eigenbases(state, {side: compute_eigenvectors(x) for side, x in covariances})
        update = compute_update(state, gradient, 1 - beta1, 1 - beta2, group["eps"])
        learning_rate = float(group["lr"])
        if group["weight_decay"]:
            parameter.mul_(1 - learning_rate * group["weight_decay"])
        bias_correction = (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        step_size = learning_rate * group["lr_scale"] * bias_correction
        parameter.sub_(update.view(parameter.shape), alpha=step_size)

    def _accumulate_covariances(self, group: Group, parameter: Tensor, gradient: Tensor) -> Tensor:
        """Add a gradient to the covariances, and return it in the shape of the moments."""
        state = self.state[parameter]
        gradient = gradient.to(_get_state_dtype(parameter))
        if (preconditioner := state.get("preconditioner")) is not None:
            gradient = gradient.flatten(1) if preconditioner.dim() == 2 else gradient
            gradient = gradient @ preconditioner.mT
        elif group["max_precondition_dim"] and gradient.dim() > 2:
            gradient = (gradient[0] if len(gradient) == 1 else gradient).flatten(1)
        if "step" not in state:
            state["step"] = self._make_step_counter(parameter)
            _initialize_state(state, gradient, group["max_precondition_dim"])
        decay = group["betas"][1]
        if "left_covariance" in state:
            state["left_covariance"].addmm_(gradient, gradient.T, beta=decay, alpha=1 - decay)
        if "right_covariance" in state:
            state["right_covariance"].addmm_(gradient.T, gradient, beta=decay, alpha=1 - decay)
        return gradient


def _check_options(options: Group) -> None:
    for name in ("lr", "eps", "weight_decay", "lr_scale"):
        if not 0 <= options[name] < math.inf:
            raise ValueError(f"SOAP: {name} must be finite and not negative, got {options[name]!r}")
    if len(options["betas"]) != 2 or not all(0 <= beta < 1 for beta in options["betas"]):
        raise ValueError(f"SOAP: betas must be two numbers in [0, 1), got {options['betas']!r}")
    for name, minimum in (("precondition_frequency", 1), ("max_precondition_dim", 0)):
        if not options[name] >= minimum:
            raise ValueError(f"SOAP: {name} must be at least {minimum}, got {options[name]!r}")


def _get_state_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def is_eigenbasis_due(group: Group, step: int) -> bool:
    return step % group["precondition_frequency"] == 0 or step in _EARLY_EIGENBASIS_STEPS


def _initialize_state(state: State, gradient: Tensor, max_precondition_dim: float) -> None:
    state["exp_avg"] = gradient.new_zeros(gradient.shape)
    state["exp_avg_sq"] = gradient.new_zeros(gradient.shape)
    if gradient.dim() != 2:
        return
    for side, size in zip(SIDES, gradient.shape, strict=True):
        if size <= max_precondition_dim:
            state[f"{side}_covariance"] = gradient.new_zeros(size, size)
            state[f"{side}_eigenvectors"] = torch.eye(
                size, dtype=gradient.dtype, device=gradient.device
            )


def _multiply_sides(left: Tensor | None, matrix: Tensor, right: Tensor | None) -> Tensor:
    """`left @ matrix @ right`, where None is the identity."""
    matrix = matrix if left is None else left @ matrix
    return matrix if right is None else matrix @ right


def compute_update(
    state: State, gradient: Tensor, weight1: Any, weight2: Any, eps: float
) -> Tensor:
    """Add the gradient to both moments with these weights, and return Adam's direction."""
    left = state.get("left_eigenvectors")
    right = state.get("right_eigenvectors")
    gradient = _multiply_sides(None if left is None else left.T, gradient, right)
    state["exp_avg"].lerp_(gradient, weight1)
    state["exp_avg_sq"].lerp_(gradient.square(), weight2)
    update = state["exp_avg"] / state["exp_avg_sq"].sqrt().add_(eps)
    update = _multiply_sides(left, update, None if right is None else right.T)
    return _multiply_sides(None, update, state.get("preconditioner"))


def get_covariances(state: State) -> dict[str, Tensor]:
    """Return the covariance of each side that is rotated."""
    return {side: state[key] for side in SIDES if (key := f"{side}_covariance") in state}


def compute_eigenvectors(covariance: Tensor) -> Tensor:
    # `eigh` raises on non-finite input; a diverged run is reported through its loss instead.
    eigenvectors = torch.linalg.eigh(covariance.double().nan_to_num(0, 0, 0)).eigenvectors
    return eigenvectors.to(covariance.dtype).contiguous()


def set_eigenbases(state: State, eigenbases: dict[str, Tensor]) -> None:
    """Replace the eigenvectors of each side and rotate the moments into them, all in place."""
    rotations: dict[str, Tensor] = {}
    for side, eigenvectors in eigenbases.items():
        previous = state[f"{side}_eigenvectors"]
        rotations[side] = eigenvectors.T @ previous if side == "left" else previous.T @ eigenvectors
        previous.copy_(eigenvectors)
    squares = {side: rotation.square() for side, rotation in rotations.items()}
    for key, factors in (("exp_avg", rotations), ("exp_avg_sq", squares)):
        if factors:
            state[key].copy_(_multiply_sides(factors.get("left"), state[key], factors.get("right")))
