import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests import stateful
from tests.fuzz import Case, fuzz
from tests.ranks import KERNELS, check


@settings(max_examples=75)
@example(3142)  # A rank keeps only a part of a panel of a product.
@example(4287)  # The same, where the rest would land on its neighbours.
@example(10608)  # A bfloat16 product of one row.
@example(400552)  # A long variance, over a dimension of one element that most ranks lack.
@example(820140)  # A widened argument counts as costly to broadcast.
@example(830547)  # A ring's product goes to tiles that it meets in no box.
@given(st.integers(0, 2**31))
def test_random_graphs(seed):
    fuzz(seed)


def test_no_kernel_both_feeds_a_loop_and_waits_for_it():
    case = Case(840362)
    check(case.function(), case.arguments, case.placements, case.shape, strategy="ring")


def test_a_rank_with_an_empty_tile_computes_the_same_copies():
    fuzz(5100412, KERNELS)


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_in_generated_kernels(seed):
    fuzz(seed, KERNELS)


@pytest.mark.parametrize("seed", range(40))
def test_random_stateful_programs(seed):
    stateful.check(seed)


@pytest.mark.parametrize("name", ["fill", "native_layer_norm", "nn.functional.ctc_loss", "unique"])
def test_the_sweep_of_torchs_ops(name):
    from tests.op_db import verdict  # Building the table takes seconds.

    assert verdict(name, samples=2)[0].startswith("right")
