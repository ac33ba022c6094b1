import pytest
import torch

from fuser_dist.runtime.launch import team_of
from host_ir import Evaluator
from tests.programs import COLLECTIVES, arguments, handwritten

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("dtype", [torch.int16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective(meshes, name, dtype):
    team = team_of(meshes((3,)))
    (program, expected), given, rank = (
        handwritten(name, 3, dtype),
        arguments(3, dtype),
        team.communicator.rank,
    )
    (result,) = Evaluator(program, team.communicator, team.device)([given[rank].to(team.device)])
    if (wanted := expected(given, rank)) is not None:
        torch.testing.assert_close(result.cpu(), wanted.to(dtype), equal_nan=True)
