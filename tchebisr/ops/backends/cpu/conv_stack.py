"""conv_stack and its gradients on the CPU: csrc/cpu/conv_stack."""

from functools import cached_property

import torch
from torch import Tensor, get_num_threads

from tchebisr._C.conv_stack import Kernels
from tchebisr.ops._common.conv_stack import (
    ConvStackParams,
    backpropagate_activation,
    prefers_channels_last,
    uses_winograd,
)
from tchebisr.ops.backends.cpu.common import Float32Output, to_contiguous_float32
from tchebisr.ops.backends.cpu.conv import ConvOps


def _pack_params(
    weights: list[Tensor], biases: list[Tensor], negative_slope: float, last_negative_slope: float
) -> ConvStackParams:
    return ConvStackParams(
        weights=[to_contiguous_float32(weight) for weight in weights],
        biases=[to_contiguous_float32(bias) for bias in biases],
        negative_slope=negative_slope,
        last_negative_slope=last_negative_slope,
    )


def _to_channels_last(x: Tensor) -> Tensor:
    """(N,C,H,W) to a contiguous float32 (N,H,W,C), which is a view if x is channels-last."""
    return to_contiguous_float32(x.permute(0, 2, 3, 1))


def _pack_input(x: Tensor) -> tuple[Tensor, bool]:
    """Return x as contiguous float32, and whether that is (N,H,W,C) instead of (N,C,H,W)."""
    if x.is_contiguous(memory_format=torch.channels_last):
        return _to_channels_last(x), True
    return to_contiguous_float32(x), False


class ConvStackOps(ConvOps):
    @cached_property
    def _conv_stack_kernels(self) -> Kernels:
        return Kernels(self.instruction_set)

    def conv_stack(
        self,
        x: Tensor,
        weights: list[Tensor],
        biases: list[Tensor],
        negative_slope: float,
        out: Tensor,
    ) -> None:
        kernels = self._conv_stack_kernels
        params = _pack_params(weights, biases, negative_slope, last_negative_slope=1.0)
        with Float32Output(out) as result:
            if prefers_channels_last(weights):
                kernels.conv_stack(*_pack_input(x), params, 0, result, False, get_num_threads())
            else:
                kernels.planar_stack(to_contiguous_float32(x), params, result, get_num_threads())

    def conv_layer(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        negative_slope: float,
        padding: int,
        out: Tensor,
    ) -> None:
        biases = [] if bias is None else [bias]
        params = _pack_params([weight], biases, negative_slope, last_negative_slope=negative_slope)
        with Float32Output(out.permute(0, 2, 3, 1)) as result:
            self._conv_stack_kernels.conv_stack(
                *_pack_input(x), params, padding, result, True, get_num_threads()
            )

    def conv_layer_input_gradient(
        self,
        grad: Tensor,
        output: Tensor,
        weight: Tensor,
        negative_slope: float,
        padding: int,
        out: Tensor,
    ) -> None:
        with Float32Output(out.permute(0, 2, 3, 1)) as result:
            self._conv_stack_kernels.input_gradient(
                grad=_to_channels_last(grad),
                output=_to_channels_last(output),
                flipped_weight=to_contiguous_float32(weight.flip(2, 3).transpose(0, 1)),
                negative_slope=negative_slope,
                padding=padding,
                out=result,
                thread_count=get_num_threads(),
            )

    def conv_layer_weight_gradient(
        self,
        grad: Tensor,
        output: Tensor,
        x: Tensor,
        negative_slope: float,
        padding: int,
        out: Tensor,
    ) -> None:
        if not uses_winograd(input_channels=out.shape[1], kernel_size=out.shape[2]):
            grad = backpropagate_activation(grad, output, negative_slope)
            self._compute_direct_weight_gradient(grad, x, padding, out)
            return
        self._conv_stack_kernels.weight_gradient(
            grad=_to_channels_last(grad),
            output=_to_channels_last(output),
            x=_to_channels_last(x),
            negative_slope=negative_slope,
            padding=padding,
            out=out,
            thread_count=get_num_threads(),
        )

    def _compute_direct_weight_gradient(
        self, grad: Tensor, x: Tensor, padding: int, out: Tensor
    ) -> None:
        """The kernel reads only its second operand channels-last, so that is the wider one."""
        output_channels, input_channels, size, _ = out.shape
        if output_channels >= input_channels:
            self.weight_gradient(x, grad, stride=1, padding=padding, out=out)
            return
        flipped = out.new_empty((input_channels, output_channels, size, size))
        self.weight_gradient(grad, x, stride=1, padding=size - 1 - padding, out=flipped)
        out.copy_(flipped.flip(2, 3).transpose(0, 1))
