"""Handwritten host programs: one for each collective, on all the ranks of a line."""

import torch

from host_ir import program as host
from host_ir.passes import manage_memory
from host_ir.program import Buffer, Event, Mesh, Program, View, Wait

WIDTH = 3
COLLECTIVES = [kind.__name__ for kind in host.Collective.__subclasses__() if kind is not host.Push]


def handwritten(name, ranks, dtype=torch.int64):
    """The program; and from each rank's [ranks, WIDTH] argument, what each gets, or None."""
    mesh, root = Mesh(("x",), (ranks,)), ranks - 1
    here, peer = mesh.coordinate(0), mesh.peer(0)
    given, made = (Buffer(name, dtype, ranks * WIDTH) for name in ("given", "made"))
    first, first_made = (View(buffer, (WIDTH,), (1,)) for buffer in (given, made))
    each, each_made = (View(buffer, (WIDTH,), (1,), peer * WIDTH) for buffer in (given, made))
    views, options, expected = {
        "AllGather": ((first, each_made), (), lambda x, r: x[:, 0]),
        "ReduceScatter": ((each, first_made), ("sum",), lambda x, r: x[:, r].sum(0)),
        "AllReduce": ((first, first_made), ("max",), lambda x, r: x[:, 0].amax(0)),
        "AllToAll": ((each, each_made), (), lambda x, r: x[:, r]),
        "Broadcast": ((first, first_made), (root,), lambda x, r: x[root, 0]),
        "Reduce": (
            (first, first_made),
            (root, "sum"),
            lambda x, r: x[:, 0].sum(0) if r == root else None,
        ),
        "Scatter": ((each, first_made), (root,), lambda x, r: x[root, r]),
        "Gather": ((first, each_made), (root,), lambda x, r: x[:, 0] if r == root else None),
        "SendReceive": (
            (first, first_made),
            ((here + 1) % ranks, (here + root) % ranks),
            lambda x, r: x[r - 1, 0],
        ),
    }[name]
    body = getattr(host, name)((0,), *views, Event("done"), *options), Wait(Event("done"))
    whole = [View(buffer, (ranks, WIDTH), (WIDTH, 1)) for buffer in (given, made)]
    result = whole[1] if views[1] is each_made else first_made
    return manage_memory(Program(name, mesh, (whole[0],), body, (result,))), expected


def arguments(ranks, dtype=torch.int64):
    """Floats have a NaN, which a maximum must keep."""
    values = torch.randint(-9, 9, (ranks, ranks, WIDTH)).to(dtype)
    if dtype.is_floating_point:
        values[-1, 0, 1] = torch.nan
    return values
