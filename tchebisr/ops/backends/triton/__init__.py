"""The Triton backend. It implements the `Backend` protocol, and docs/gpu.md lists its kernels."""

from tchebisr.ops.backends.triton.cascade import patch_cascade
from tchebisr.ops.backends.triton.channels_last import (
    conv_layer,
    conv_layer_input_gradient,
    conv_layer_weight_gradient,
)
from tchebisr.ops.backends.triton.clusters import (
    cluster_affine,
    cluster_products,
    cluster_weight_gradient,
)
from tchebisr.ops.backends.triton.compact import compact_ttdsr
from tchebisr.ops.backends.triton.conv import (
    adjoint,
    correlate,
    divide_by_coverage,
    weight_gradient,
)
from tchebisr.ops.backends.triton.conv_stack import conv_stack
from tchebisr.ops.backends.triton.loss import power_gradient, power_sums
from tchebisr.ops.backends.triton.resize import enlarge, upsample_add_to_uint8
from tchebisr.ops.backends.triton.ridge import solve_moments
from tchebisr.ops.backends.triton.search import (
    batched_nearest_centroid,
    centroid_distances,
    kmeans,
    nearest_centroid,
)
from tchebisr.ops.backends.triton.transform import transform, transform_adjoint
from tchebisr.ops.backends.triton.ttdsr import folded_ttdsr

__all__ = [
    "adjoint",
    "batched_nearest_centroid",
    "centroid_distances",
    "cluster_affine",
    "cluster_products",
    "cluster_weight_gradient",
    "compact_ttdsr",
    "conv_layer",
    "conv_layer_input_gradient",
    "conv_layer_weight_gradient",
    "conv_stack",
    "correlate",
    "divide_by_coverage",
    "enlarge",
    "folded_ttdsr",
    "kmeans",
    "nearest_centroid",
    "patch_cascade",
    "power_gradient",
    "power_sums",
    "solve_moments",
    "transform",
    "transform_adjoint",
    "upsample_add_to_uint8",
    "weight_gradient",
]
