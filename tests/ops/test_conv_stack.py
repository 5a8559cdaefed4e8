import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tchebisr import ops
from tchebisr.ops.conv_stack import conv_layer
from tests.ops.support import (
    HALF_DTYPES,
    LAYOUTS,
    assert_close,
    make_random_array,
    run_opcheck,
    to_numpy,
)
from tests.reference import conv_stack as reference

# (batch size, height, width) of the result, channel counts, kernel sizes
CASES = {
    "winograd": ((2, 9, 14), (32, 32, 32, 32), (3, 3, 3)),
    "one_pixel": ((1, 1, 1), (16, 16, 16), (3, 3)),
    "odd_channels": ((1, 6, 7), (7, 19, 33, 14), (3, 3, 3)),
    "mixed_sizes": ((1, 7, 10), (3, 32, 16, 48, 16, 16, 16), (5, 3, 1, 3, 2, 3)),
    "wide_image": ((1, 3, 530), (16, 16, 16), (3, 3)),
    "tall_image": ((1, 730, 2), (16, 16, 16), (3, 3)),
    "narrow_one_output": ((2, 5, 29), (1, 9, 4, 1), (7, 1, 7)),
    "narrow_three_outputs": ((1, 4, 200), (3, 5, 3), (4, 3)),
    "narrow_tall_image": ((1, 200, 3), (2, 1), (3,)),
    "winograd_5x5": ((2, 10, 59), (19, 33, 16, 16, 17), (5, 5, 3, 5)),
    "wide_to_one_output": ((1, 5, 29), (1, 35, 1), (9, 5)),
    "wide_to_few_outputs": ((2, 3, 13), (16, 4, 32, 3, 16, 2), (4, 1, 2, 3, 1)),
    "pointwise": ((1, 3, 5), (5, 2), (1,)),
    "empty": ((0, 2, 3), (16, 16), (3,)),
}


def make_stack(output_shape, channel_counts, kernel_sizes):
    """Return x, weights and biases, scaled so that each layer keeps the magnitude of its input."""
    batch_size, height, width = output_shape
    size_reduction = sum(size - 1 for size in kernel_sizes)
    x = make_random_array(
        batch_size, channel_counts[0], height + size_reduction, width + size_reduction
    )
    weights = []
    biases = []
    layers = zip(itertools.pairwise(channel_counts), kernel_sizes, strict=True)
    for seed, ((inputs, outputs), size) in enumerate(layers):
        gain = 2.0 ** -round(np.log2(size * inputs**0.5))
        weights.append(make_random_array(outputs, inputs, size, size, seed=seed) * gain)
        biases.append(make_random_array(outputs, seed=seed) / 4)
    return x, weights, biases


def convert_stack(convert, x, weights, biases):
    return convert(x), list(map(convert, weights)), list(map(convert, biases))


@pytest.mark.parametrize("case", CASES)
def test_values(backend, case):
    arrays = make_stack(*CASES[case])
    out = ops.conv_stack(*convert_stack(backend.tensor, *arrays))
    assert out.is_contiguous()
    assert_close(out, reference.conv_stack(*arrays))


@pytest.mark.parametrize("case", CASES)
def test_gradients(backend, case):
    arrays = make_stack(*CASES[case])
    x, weights, biases = convert_stack(lambda array: backend.tensor(array, grad=True), *arrays)
    out = ops.conv_stack(x, weights, biases)
    assert_close(out, reference.conv_stack(*arrays))
    grad = make_random_array(*out.shape, seed=9)
    actual = torch.autograd.grad(out, [x, *weights, *biases], backend.tensor(grad))
    for pair in zip(actual, reference.compute_gradients(grad, *arrays, 0.1), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("case", ["odd_channels", "pointwise", "narrow_one_output"])
@pytest.mark.parametrize("negative_slope", [0.0, 1.0, 3.0, -0.5])
@pytest.mark.simd
def test_negative_slopes(case, negative_slope):
    arrays = make_stack(*CASES[case])
    x, weights, biases = convert_stack(lambda array: torch.tensor(array).float(), *arrays)
    expected = reference.conv_stack(*arrays, negative_slope)
    assert_close(ops.conv_stack(x, weights, biases, negative_slope=negative_slope), expected)
    out = ops.conv_stack(x.requires_grad_(), weights, biases, negative_slope=negative_slope)
    expected = reference.compute_gradients(np.ones(out.shape), *arrays, negative_slope)[0]
    assert_close(torch.autograd.grad(out.sum(), x)[0], expected)


@pytest.mark.parametrize("case", ["odd_channels", "narrow_one_output"])
def test_biases_are_optional(backend, case):
    x, weights, biases = make_stack(*CASES[case])
    tensors = convert_stack(backend.tensor, x, weights, biases)
    assert_close(ops.conv_stack(*tensors[:2]), reference.conv_stack(x, weights))
    out = ops.conv_stack(*tensors[:2], [None, tensors[2][1], None])
    assert_close(out, reference.conv_stack(x, weights, [None, biases[1], None]))


@pytest.mark.parametrize("case", ["odd_channels", "narrow_one_output"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, case, layout):
    tensors = convert_stack(
        lambda array: LAYOUTS[layout](backend.tensor(array)), *make_stack(*CASES[case])
    )
    expected = reference.conv_stack(*convert_stack(to_numpy, *tensors))
    assert_close(ops.conv_stack(*tensors), expected)


@pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float64])
def test_other_dtypes(backend, dtype):
    arrays = make_stack((1, 5, 6), (16, 16), (3,))
    tensors = convert_stack(lambda array: backend.tensor(array, dtype), *arrays)
    out = ops.conv_stack(*tensors)
    assert out.dtype == dtype
    assert_close(out, reference.conv_stack(*convert_stack(to_numpy, *tensors)))


@pytest.mark.parametrize("case", ["winograd", "winograd_5x5", "narrow_one_output"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_input_reaches_its_receptive_field_only_in_its_image(backend, case, value):
    x, weights, biases = make_stack(*CASES[case])
    x[0, 0, 7, 8] = value
    with np.errstate(invalid="ignore"):
        expected_mask = ~np.isfinite(reference.conv_stack(x, weights, biases))
    out = to_numpy(ops.conv_stack(*convert_stack(backend.tensor, x, weights, biases)))
    assert expected_mask.any()
    assert not np.isfinite(out[expected_mask]).any()
    assert np.isfinite(out[1]).all()


@pytest.mark.simd
@pytest.mark.parametrize("kernel_sizes", [(3, 3, 3), (3, 2, 3), (3, 4, 3), (3, 5, 5)])
def test_results_and_gradients_do_not_depend_on_the_thread_count(kernel_sizes):
    arrays = make_stack((1, 70, 75), (16, 16, 16, 16), kernel_sizes)
    x, weights, _ = convert_stack(lambda array: torch.tensor(array).float(), *arrays)
    leaves = [x.requires_grad_(), weights[0].requires_grad_()]
    results = []
    original_count = torch.get_num_threads()
    try:
        for thread_count in (1, 2, 6):
            torch.set_num_threads(thread_count)
            with torch.no_grad():
                fused = ops.conv_stack(x, weights)
            results.append([fused, *torch.autograd.grad(ops.conv_stack(x, weights), leaves, fused)])
    finally:
        torch.set_num_threads(original_count)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("channel_counts", "kernel_size", "padding"),
    [((16, 19), 3, 1), ((32, 16), 3, 2), ((2, 16), 5, 2), ((16, 4), 4, 1)],
)
def test_padded_layer_equals_the_layer_on_a_padded_input(
    backend, channel_counts, kernel_size, padding
):
    arrays = make_stack((2, 6, 109), channel_counts, (kernel_size,))
    x, (weight,), (bias,) = convert_stack(lambda array: backend.tensor(array, grad=True), *arrays)
    actual = conv_layer(x, weight, bias, 0.1, padding)
    expected = conv_layer(F.pad(x, (padding,) * 4), weight, bias, 0.1)
    grad = backend.tensor(make_random_array(*expected.shape, seed=9))
    results = [
        [out, *torch.autograd.grad(out, [x, weight, bias], grad)] for out in (actual, expected)
    ]
    for result, expected_result in zip(*results, strict=True):
        assert_close(result, to_numpy(expected_result))


@pytest.mark.parametrize(
    ("output_shape", "channel_counts", "kernel_size", "padding", "dtype"),
    [
        ((2, 9, 14), (32, 32), 3, 1, torch.float16),
        ((3, 5, 3), (16, 16), 3, 0, torch.bfloat16),
        ((1, 3, 70), (7, 19), 3, 2, torch.float16),
        ((2, 6, 5), (2, 32), 8, 0, torch.float16),
        ((2, 6, 5), (32, 4), 4, 0, torch.float16),
        ((1, 5, 6), (32, 9), 3, 0, torch.float16),
        ((1, 1, 1), (1, 1), 1, 0, torch.float16),
        ((1, 2, 3), (16, 32), 8, 3, torch.float16),
        ((1, 4, 4), (33, 8), 3, 1, torch.float16),
    ],
)
def test_half_precision_layer_and_gradients(
    backend, output_shape, channel_counts, kernel_size, padding, dtype
):
    """The slope is a power of two, so that only the results are rounded."""
    arrays = make_stack(output_shape, channel_counts, (kernel_size,))
    tensors = convert_stack(lambda array: backend.tensor(array, dtype, grad=True), *arrays)
    x, weights, biases = convert_stack(to_numpy, *tensors)
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    leaves = [tensors[0], *tensors[1], *tensors[2]]
    out = conv_layer(*leaves, 0.25, padding)
    linear_result = reference.conv_stack(x, weights, biases)
    slopes = np.where(linear_result > 0, 1, 0.25)
    assert_close(out, linear_result * slopes)
    grad = backend.tensor(make_random_array(*out.shape, seed=9), dtype)
    expected = reference.compute_gradients(to_numpy(grad) * slopes, x, weights, biases, 0.25)
    expected[0] = expected[0][:, :, padding : -padding or None, padding : -padding or None]
    for pair in zip(torch.autograd.grad(out, leaves, grad), expected, strict=True):
        assert_close(*pair)


@pytest.mark.no_sanitizer
@pytest.mark.parametrize("padding", [0, 1])
def test_layer_derivatives_in_every_mode(padding):
    x, (weight,), (bias,) = make_stack((1, 2, 2), (2, 2), (3,))
    inputs = [torch.tensor(array, requires_grad=True) for array in (x, weight, bias)]

    def run_layer(*inputs):
        return conv_layer(*inputs, 0.1, padding)

    assert torch.autograd.gradcheck(run_layer, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run_layer, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.no_sanitizer
@torch.no_grad()
def test_onnx_export():
    onnxruntime = pytest.importorskip("onnxruntime")
    arrays = make_stack(*CASES["odd_channels"])
    x, weights, biases = convert_stack(lambda array: torch.tensor(array).float(), *arrays)

    class Stack(torch.nn.Module):
        def forward(self, x):
            return ops.conv_stack(x, weights, biases)

    program = torch.onnx.export(Stack().eval(), (x,), input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    assert_close(
        torch.tensor(session.run(None, {"x": x.numpy()})[0]), reference.conv_stack(*arrays)
    )


@pytest.mark.no_sanitizer
def test_registration():
    arrays = make_stack((2, 3, 4), (16, 16), (3,))
    x, weights, biases = convert_stack(lambda array: torch.tensor(array).float(), *arrays)
    run_opcheck("conv_stack", x, weights, biases, 0.1)
    run_opcheck("conv_layer", x.requires_grad_(), weights[0].requires_grad_(), biases[0], 0.1, 1)


@pytest.mark.parametrize(
    ("shapes", "biases", "message"),
    [
        ([], None, "weights must have at least 1 layer"),
        ([(4, 3, 3, 3)], None, r"weights\[0\] must have shape \(O, 2, 3, 3\)"),
        ([(4, 2, 3, 3), (4, 2, 1, 1)], None, r"weights\[1\] must have shape \(O, 4, 1, 1\)"),
        ([(4, 2, 3, 1)], None, r"weights\[0\] must have shape"),
        ([(4, 2, 3)], None, r"weights\[0\] must have shape"),
        ([(0, 2, 3, 3)], None, r"weights\[0\] must not be empty"),
        ([(2, 2, 3, 3), (2, 2, 4, 4)], None, "x must have at least 6 pixels"),
        ([(4, 2, 3, 3)], [], "biases must have one entry per layer"),
        ([(4, 2, 3, 3)], [torch.zeros(3)], r"biases\[0\] must have shape \(4\)"),
    ],
)
def test_invalid_argument_error_message(shapes, biases, message):
    with pytest.raises(ValueError, match=message):
        ops.conv_stack(torch.zeros(1, 2, 5, 9), [torch.zeros(shape) for shape in shapes], biases)
