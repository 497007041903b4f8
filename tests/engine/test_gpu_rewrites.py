"""The rewrites that only a GPU gets are plain arithmetic, so they are checked here against PyTorch's own operators."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from medrobust.engine.convolution import convolve
from medrobust.engine.pooling import max_pool_gradient
from medrobust.engine.stem import stem_over_blocks


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(7, 20), pairs(1, 7), pairs(0, 3), st.integers(1, 4))
def test_the_stem_over_blocks_is_the_convolution_to_the_second_derivative(size, kernel, padding, channels):
    shapes = (2, channels, *size), (5, channels, *kernel), (5,)
    x, weight, bias = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)

    def derivatives(output):
        (first,) = torch.autograd.grad(output.relu_().square().sum(), x, create_graph=True)
        return output, first, *torch.autograd.grad(first.square().sum(), (weight, bias))

    found = derivatives(stem_over_blocks(x, weight, bias, padding, convolve))
    torch.testing.assert_close(found, derivatives(F.conv2d(x, weight, bias, 2, padding)))


@given(pairs(5, 14), pairs(1, 4), pairs(2, 3), st.booleans(), st.booleans(), st.booleans())
def test_the_pooling_gradient_is_pytorchs(size, kernel, stride, pads, ceil_mode, is_channels_last):
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    x = torch.randn(2, 3, *size, dtype=torch.float64).round().contiguous(memory_format=layout)  # with ties
    geometry = kernel, stride, [pads * (side // 2) for side in kernel], (1, 1), ceil_mode
    output, indices = F.max_pool2d(x, *geometry, return_indices=True)
    arguments = torch.randn_like(output), x, *geometry, indices
    expected = torch.ops.aten.max_pool2d_with_indices_backward(*arguments)
    torch.testing.assert_close(max_pool_gradient(*arguments), expected, check_stride=True)
