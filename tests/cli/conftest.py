import pytest
import torch

from tests.cli.command import random_update


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pairs(scratch):
    """The content of z.pt."""
    pairs = {"z": torch.randn(1, 5, 5, 6, dtype=torch.float64), "mask": torch.rand(1, 5, 5) < 0.7}
    torch.save(pairs, "z.pt")
    return pairs


@pytest.fixture
def update(scratch):
    """The module whose state dict is weights.pt."""
    module = random_update()
    torch.save(module.state_dict(), "weights.pt")
    return module
