"""Convolutions in any number of dimensions, computed with the channels last."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_lazy.backends.xla.rules.axes import channels_first, channels_last, per_axis
from torch_lazy.backends.xla.rules.table import Ints, Type, computes, pull_back


def _convolve(x: Array, weight: Array, shape: Ints, *options: Any) -> Array:
    """From channels last to channels last. `shape` is the result's, with the channels first."""
    stride, padding, dilation, transposed, _, groups = options
    spatial = x.ndim - 2
    stride, padding, dilation = (per_axis(each, spatial) for each in (stride, padding, dilation))
    edges, spread = [(each, each) for each in padding], None
    if transposed:
        # The same as a plain convolution of the spread-out input with the mirrored kernel.
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = lax.rev(weight.reshape(-1, *weight.shape[2:]), range(2, x.ndim))
        for d in range(spatial):
            reach = dilation[d] * (weight.shape[d + 2] - 1)
            after = shape[d + 2] - 1 - (x.shape[d + 1] - 1) * stride[d] + padding[d]
            edges[d] = (reach - padding[d], after)
        stride, spread = (1,) * spatial, stride
    image = (0, spatial + 1, *range(1, spatial + 1))
    layouts = lax.ConvDimensionNumbers(image, (spatial + 1, spatial, *range(spatial)), image)
    kernel = weight.transpose(*range(2, x.ndim), 1, 0)
    return lax.conv_general_dilated(x, kernel, stride, edges, spread, dilation, layouts, groups)


@computes("convolution")
def _convolution(out: Type, x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    spatial = x.ndim - 2
    y = _convolve(channels_last(x, spatial), weight, out.shape, *options)
    return channels_first(y if bias is None else y + bias, spatial)


@computes("convolution_backward")
def _convolution_backward(
    out: Type, grad: Array, x: Array, weight: Array, bias_shape: Any, *options: Any
) -> tuple[Array, Array, Array]:
    spatial, how = x.ndim - 2, (grad.shape, *options[:-1])
    x, grad = channels_last(x, spatial), channels_last(grad, spatial)
    grad_x = pull_back(lambda x: _convolve(x, jnp.conj(weight), *how), x, grad)
    grad_weight = pull_back(lambda weight: _convolve(jnp.conj(x), weight, *how), weight, grad)
    return channels_first(grad_x, spatial), grad_weight, grad.sum(range(spatial + 1))
