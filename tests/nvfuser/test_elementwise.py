"""Every elementwise op against PyTorch, in each dtype that it takes."""

import pytest
import torch
import torch.nn.functional as F

from tests.nvfuser.definitions import define, on_ranks, results_of
from tests.ranks import DEVICE, KERNELS

INTEGERS, FLOATS = (torch.int32, torch.int64), (torch.float32, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)
GROUPS = [
    (
        1,
        INTEGERS + FLOATS + COMPLEX,
        """abs acos acosh asin asinh atan atanh cos cosh exp isfinite isinf isnan isreal log log2
        logical_not neg real reciprocal rsqrt sigmoid sin sinh sqrt tan tanh""",
    ),
    (1, INTEGERS + FLOATS, "erf erfc erfinv exp2 expm1 lgamma log10 log1p relu sign signbit"),
    (1, FLOATS, "ceil erfcinv floor frac gelu isneginf isposinf round silu trunc"),
    (1, COMPLEX, "imag"),
    (1, (torch.bool, *INTEGERS), "bitwise_not"),
    (2, INTEGERS + FLOATS + COMPLEX, "add div eq mul ne sub truediv"),
    (2, INTEGERS + FLOATS, "atan2 fmod ge gt le lt maximum minimum pow remainder"),
    (2, (torch.bool, *INTEGERS), "bitwise_and bitwise_or bitwise_xor logical_and logical_or"),
    (2, INTEGERS, "bitwise_left_shift bitwise_right_shift ceildiv gcd mod"),
    (2, FLOATS, "complex nextafter"),
]
REFERENCES = {
    "erfcinv": lambda x: torch.erfinv(1 - x.double()).to(x.dtype),
    "gelu": F.gelu,
    "silu": F.silu,
    "div": lambda a, b: a.div(b, rounding_mode="trunc" if a.dtype in INTEGERS else None),
    "truediv": torch.true_divide,
    "ceildiv": lambda a, b: (a / b).ceil().to(a.dtype),
    "mod": torch.fmod,
}
CASES = [(*group[::2], dtype) for group in GROUPS for dtype in group[1]]
IDS = [f"{names.split()[0]}-{dtype}" for _, names, dtype in CASES]


def operands_for(arity, dtype):
    """They are strided, and they broadcast."""
    options = {"dtype": dtype, "device": DEVICE, "noncontiguous": True}
    bounds = {} if dtype == torch.bool else {"low": -5, "high": 5}
    first = torch.testing.make_tensor(3, 7, **options, **bounds)
    second = torch.testing.make_tensor(7, **options, **bounds, exclude_zero=dtype != torch.bool)
    return [first, second][:arity]


def all_of(names):
    return lambda ops, *views: [getattr(ops, name)(*views) for name in names.split()]


def compare(names, results, operands):
    expected = {
        name: (REFERENCES.get(name) or getattr(torch, name))(*operands) for name in names.split()
    }
    actual = dict(zip(expected, results, strict=True))
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("arity", "names", "dtype"), CASES, ids=IDS)
def test_against_torch(arity, names, dtype):
    operands = operands_for(arity, dtype)
    compare(names, results_of(all_of(names), *operands), operands)


@pytest.mark.parametrize(("arity", "names", "dtype"), CASES, ids=IDS)
def test_in_generated_kernels(arity, names, dtype, slow):
    operands = operands_for(arity, dtype)
    fd = define(all_of(names), operands)
    compare(names, on_ranks(fd, operands, (1,), KERNELS).outputs, operands)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_logical_shift_brings_in_zeros(dtype):
    limits = torch.iinfo(dtype)
    numbers, counts = [limits.min, -77, -1, 0, 1234, limits.max], [0, 1, 3, limits.bits - 1, 64]
    x, by = (torch.tensor(each, dtype=dtype, device=DEVICE) for each in (numbers, counts))
    (result,) = results_of(lambda o, x, by: o.logical_right_shift(x, by), x[:, None], by)
    expected = [[n % 2**limits.bits >> count if count else n for count in counts] for n in numbers]
    assert result.tolist() == expected
