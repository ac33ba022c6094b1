"""Projects a Boltz-2 prediction's seconds by stage: python -m tests.models.projected_time 4096

The model runs on blanks, as for `fuser-dist fold --explain`, with 3 recycles and 200 steps. Each
graph that it calls is planned for H100s and timed by the cost model. The host's time is left out.
"""

import sys
from collections import Counter
from dataclasses import replace
from functools import cache
from unittest import mock

import fuser_dist
from fuser_dist.explain import Explanation
from fuser_dist.explain.units import format_mesh
from fuser_dist.problem import H100_MEMORY, Machine, cluster
from fuser_dist.runtime import prediction
from fuser_dist.runtime.fitting import fit
from fuser_dist.runtime.forecast import Forecast
from fuser_dist.runtime.steady import steady_part
from tests.models.tokens_table import verdict

MESHES = (1, 1, 1), (1, 2, 4)


class Counting(Forecast):
    """A denoiser's steady work counts once."""

    def __init__(self):
        super().__init__()
        self.calls, self.problems, self._steps = Counter(), {}, {}

    def note(self, standin, arguments):
        if standin not in self._steps:
            self._steps[standin] = self._after_hoisting(standin, arguments)
        self._count(self._steps[standin])

    def _after_hoisting(self, standin, arguments):
        problem, under_way = standin._problem, prediction.current.get()
        if not under_way or not under_way.expected:
            return problem
        team = replace(standin.team, memory=H100_MEMORY)
        steady = steady_part(problem, arguments, under_way, team, standin._mesh)
        if steady is None:
            return problem
        self._count(steady.executable.compilation.sharded.problem)
        return steady.step

    def _count(self, problem):
        self.problems[id(problem)] = problem
        self.calls[self._stage, id(problem)] += 1


def seconds_by_stage(forecast, shape):
    alone, machine = cluster(MESHES[0]).mesh, Machine(cluster(shape))

    @cache
    def seconds(key):
        # Tiles that wait would leave one rank's plans less room than it has.
        problem = replace(forecast.problems[key].moved(alone, machine.mesh), idle=0)
        return Explanation(fit(problem, machine)).forward.seconds

    found = Counter()
    for (stage, key), count in forecast.calls.items():
        found[stage] += count * seconds(key)
    return {**found, "total": found.total()}


if __name__ == "__main__":
    fuser_dist.init_mesh(device="cpu")
    with mock.patch("fuser_dist.alphafold.folding.explaining.Forecast", Counting):
        counted = verdict(int(sys.argv[1]), recycles=3, steps=200).forecast
    columns = [seconds_by_stage(counted, shape) for shape in MESHES]
    print(" " * 24, *(f"{format_mesh(shape[1:]):>8}" for shape in MESHES))
    for stage in columns[0]:
        print(f"{stage:24}", *(f"{each[stage]:8.2f}" for each in columns))
