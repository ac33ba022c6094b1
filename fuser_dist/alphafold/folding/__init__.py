"""Runs a model's own command on a mesh.

The first rank runs the command as it is, which takes itself for a lone process. So it alone reads
the input, makes the features and writes the files. When it calls the model, the call is sent to the
other ranks, each with its own tiles, and all of them make it together.
"""

from fuser_dist.alphafold.folding.commands import Command, command_of
from fuser_dist.alphafold.folding.explaining import explain
from fuser_dist.alphafold.folding.ranks import follow, lead
from fuser_dist.alphafold.folding.timing import Timing, time_prediction

__all__ = ["Command", "Timing", "command_of", "explain", "follow", "lead", "time_prediction"]
