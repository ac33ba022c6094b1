"""The host IR on its own, with handwritten programs."""

from dataclasses import replace

import pytest
import torch

from host_ir import InvalidProgram, Network, format_program, simulate, usage, verify
from host_ir.program import Allocate, Free, Wait, When
from tests.nccl import assert_calls_match
from tests.programs import COLLECTIVES, arguments, handwritten


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective(name, ranks):
    (program, expected), given = handwritten(name, ranks), arguments(ranks)
    verify(program)
    assert_calls_match(program)
    simulation = simulate(program, [[each] for each in given])
    for rank, (result,) in enumerate(simulation.results):
        assert expected(given, rank) is None or torch.equal(result, expected(given, rank))
    assert simulation.bytes_sent == [usage(program, rank).bytes_sent for rank in range(ranks)]
    assert name in format_program(program)


def without(program, kind):
    return replace(program, body=tuple(x for x in program.body if not isinstance(x, kind)))


def test_the_verifier_wants_waits_and_lifetimes():
    program, _ = handwritten("AllGather", 2)
    allocation, collective, wait = program.body
    early_free = replace(
        program, body=(allocation, collective, Free(collective.source.buffer), wait)
    )
    for broken, rule in [
        (without(program, Wait), "nothing waits"),
        (without(program, Allocate), "not allocated"),
        (replace(program, results=()), "never freed"),
        (early_free, "given"),
    ]:
        with pytest.raises(InvalidProgram, match=rule):
            verify(broken)


def test_the_verifier_wants_the_same_collectives_on_every_rank():
    program, _ = handwritten("AllReduce", 2)
    allocation, *rest = program.body
    only_first = When(program.mesh.coordinate(0), 0, 1, tuple(rest))
    with pytest.raises(InvalidProgram, match="AllReduce"):
        verify(replace(program, body=(allocation, only_first)))


def test_a_backend_finds_no_key_of_ours_in_its_store(monkeypatch):
    """NCCL reads its id from the key "0"."""
    found, gloo = [], torch.distributed.ProcessGroupGloo

    def backend(store, *arguments):
        found.append(store.check(["0"]))
        return gloo(store, *arguments)

    monkeypatch.setattr(torch.distributed, "ProcessGroupGloo", backend)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Network(torch.distributed.HashStore(), 0, 10).group((0,), torch.device("cpu"))
    assert found == [False]


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_verifier_refuses_a_half_written_buffer(ranks):
    program, _ = handwritten("AllReduce", ranks)
    (row,) = program.results
    with pytest.raises(InvalidProgram, match="elements of made that are not written"):
        verify(replace(program, results=(replace(row, shape=(ranks * row.shape[0],)),)))
