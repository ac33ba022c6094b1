"""Joins the ranks of a job, keeps them in step, and ends them together."""

from fuser_dist.runtime.launch.job import init_mesh
from fuser_dist.runtime.launch.mpirun import mpirun_command
from fuser_dist.runtime.launch.team import Team, lone_team, team_among, team_of

__all__ = ["Team", "init_mesh", "lone_team", "mpirun_command", "team_among", "team_of"]
