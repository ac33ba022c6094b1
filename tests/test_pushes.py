"""All-to-alls that store into their peers' memory, with all ranks in one process."""

from dataclasses import replace

import pytest
import torch

from fuser_dist.alphafold import Architecture, PairformerBlock
from host_ir import Free, InvalidProgram, Launch, Push, Wait, format_program, usage, verify
from host_ir.heap import heap_of
from tests.ranks import KERNELS, TILES, S, check, compile_for, pairs, randomized
from tests.test_triangle import DIRECTIONS, update

SMALL = Architecture(8, heads=2, head_width=4, single_channels=16, single_heads=2)
SYMMETRIC = {"transport": "symmetric"}


def copies_for_messages(explanation):
    names = (each.name for each in explanation.forward.kernels)
    return [name for name in names if name.endswith("_sent") or "all_to_all" in name]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("shape", "tokens"), [((1, 2, 4), 16), ((1, 4, 2), 23), ((2, 2, 2), 3)])
def test_the_update(shape, tokens, direction):
    call = update(direction=direction), pairs(tokens, 8, 2), [TILES] * 2, shape
    result = check(*call, strategy="all_to_all", **SYMMETRIC)
    assert "Push" in result.explanation.backward.collectives
    assert sum(result.bytes_sent) == result.explanation.bytes_sent


def test_ranks_with_empty_tiles_map_their_mailboxes_too():
    check(update(), pairs(1, 8), [TILES] * 2, (1, 4, 2), strategy="broadcast", **SYMMETRIC)


def test_in_generated_kernels():
    call = update(dtype=torch.float32), pairs(11, 8, dtype=torch.float32), [TILES] * 2, (1, 2, 2)
    check(*call, backend=KERNELS, strategy="all_to_all", **SYMMETRIC)


def test_a_block_repacks_nothing_for_them():
    block = randomized(PairformerBlock(SMALL)).eval().requires_grad_(False)
    z, _ = pairs(13, 8, trained=False)
    call = block, [torch.randn(1, 13, 16).double(), z], [None, TILES], (1, 2, 4)
    pushed, sent = (check(*call, strategy="all_to_all", **x).explanation for x in (SYMMETRIC, {}))
    assert copies_for_messages(sent) and not copies_for_messages(pushed)


def test_in_chunks_under_a_memory_limit():
    call = update(16), pairs(40, 16, trained=False), [TILES] * 2, (1, 2, 2)
    options = {"strategy": "all_to_all", **SYMMETRIC}
    with torch.no_grad():
        limit = int(0.8 * compile_for(*call, **options)[0].peak_memory)
        explanation = check(*call, memory_limit=limit, **options).explanation
    assert explanation.peak_memory <= limit and explanation.forward.collectives.count("Push") > 3


def with_its_transpose(x):
    return x.sin() + x.T


@pytest.fixture
def program():
    compilation, *_ = compile_for(
        with_its_transpose, [torch.randn(7, 7)], [[S(0)]], (3,), **SYMMETRIC
    )
    return compilation.forward.program


def test_the_heap_counts_as_memory(program):
    assert "= Push(" in format_program(program)
    assert 0 < heap_of(program).nbytes <= min(usage(program, 0, "symmetric").memory)


def test_the_verifier_wants_waits_temporaries_and_the_right_remote_views(program):
    body = program.body
    push = next(x for x in body if isinstance(x, Push))
    (remote,) = push.store.outputs
    astray = replace(push, store=replace(push.store, outputs=(replace(remote, offset=0),)))
    early = Launch(push.store.kernel, (), (replace(push.source, shape=(1, 1), offset=0),))
    after = body.index(push) + 1
    for broken, rule in [
        ([x for x in body if not isinstance(x, Wait)], "before the wait for Push"),
        ([*body[:after], early, *body[after:]], "writes .* before the wait for Push"),
        ([x for x in body if x != Free(remote.buffer)], "must be a temporary"),
        ([astray if x is push else x for x in body], "other elements"),
    ]:
        with pytest.raises(InvalidProgram, match=rule):
            verify(replace(program, body=tuple(broken)))
