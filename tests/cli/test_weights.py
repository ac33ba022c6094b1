"""Which layer of a file is run, and in which direction."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fuser_dist.cli.chains import DistanceModel
from fuser_dist.cli.files import checkpoint
from fuser_dist.cli.files.weights import read_layer
from tests.cli.command import FILES, assert_output, command, random_update

pytestmark = pytest.mark.usefixtures("pairs")


def save_under(*prefixes, direction="incoming"):
    module = random_update(direction=direction)
    state = module.state_dict()
    torch.save({f"{p}.{key}": state[key] for p in prefixes for key in state}, "weights.pt")
    return module


def test_an_incoming_layer_under_activation_checkpointing(pairs):
    module = random_update(direction="incoming")
    block = nn.ModuleDict({"tri_mul_in": checkpoint_wrapper(module)})
    # Its state dict hides the wrapper, but named_parameters, which an EMA copies, does not.
    torch.save(dict(nn.Module.named_parameters(block)), "weights.pt")
    outcome = command(FILES)
    assert (outcome.status, outcome.stderr) == (0, "")
    assert_output(module(**pairs))


@pytest.mark.parametrize(
    ("prefix", "direction"),
    [
        ("tri_mul_in._orig_mod", "incoming"),
        ("tri_mul_in._checkpoint_wrapped_module", "incoming"),
        ("_orig_mod.tri_mul_in._fsdp_wrapped_module._orig_mod", "incoming"),
        ("tri_mul_in.module", "incoming"),
        ("triangle_multiplication_incoming", "incoming"),
        ("tri_mul_out._orig_mod", "outgoing"),
        ("incoming_run.tri_mul_out", "outgoing"),
    ],
)
def test_the_direction_is_read_through_wrappers(prefix, direction):
    save_under(prefix)
    assert read_layer(Path("weights.pt"), None, None).module.direction == direction


@pytest.mark.parametrize(
    "name",
    ["layers.1.tri_mul_in", "layers[1].tri_mul_in", "layers/1/", "layers.1._orig_mod.tri_mul_in"],
)
def test_a_layer_as_it_is_typed(name):
    save_under("layers.1._orig_mod.tri_mul_in", "layers.11._orig_mod.tri_mul_in")
    assert read_layer(Path("weights.pt"), name, None).name == "layers.1.tri_mul_in"


def test_a_name_that_hides_the_direction_needs_the_option(pairs):
    module = save_under("blocks.3.second")
    assert "outgoing or incoming: give --direction" in command(FILES).error
    assert command(FILES, "--direction", "incoming").status == 0
    assert_output(module(**pairs))


def test_a_layer_saved_on_its_own_is_outgoing_with_a_note(pairs, update):
    outcome = command(FILES)
    assert outcome.status == 0 and "was run as outgoing" in outcome.stderr
    assert_output(update(**pairs))


def test_the_layers_of_trains_checkpoint(pairs):
    model = DistanceModel(channels=6, blocks=2).double()
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter.detach().normal_())
    optimizer.step()
    path = Path("weights.pt")
    checkpoint.save(path, checkpoint.Settings(channels=6, blocks=2), model, optimizer, [1.0])

    directions = [read_layer(path, f"updates.{i}", None).module.direction for i in range(4)]
    assert directions == ["outgoing", "incoming", "outgoing", "incoming"]
    assert "holds 4 triangle updates" in command(FILES).error
    assert "is incoming" in command(f"{FILES} --layer updates.1 --direction outgoing").error
    assert command(f"{FILES} --layer updates.3").status == 0
    assert_output(model.updates[3](**pairs))
