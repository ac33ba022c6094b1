"""Files as users save them give the clean file's tensors, or their true fault. No code is run."""

import argparse
import collections
import gzip
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from fuser_dist.cli.files import reading
from fuser_dist.cli.files.pair_input import read_pairs
from tests.cli.command import FILES, Trap, assert_output, command

pytestmark = pytest.mark.usefixtures("pairs")


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def arrays(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def assert_read(path, pairs):
    z, mask = read_pairs(Path(path))
    assert torch.equal(z, pairs["z"]) and torch.equal(mask.bool(), pairs["mask"])


@pytest.mark.parametrize("save", [torch.save, save_legacy])
@pytest.mark.parametrize(
    "convert",
    [
        lambda mask: mask.numpy(),
        lambda mask: np.asfortranarray(mask.numpy()),
        lambda mask: mask.numpy().astype(">f4"),
        lambda mask: mask.tolist(),
        lambda mask: mask.int().tolist(),
        lambda mask: list(mask),
        lambda mask: list(mask.numpy()),
        lambda mask: mask.to_sparse(),
    ],
    ids=["array", "fortran", "big", "bools", "ints", "tensors", "arrays", "sparse"],
)
def test_a_mask_in_any_form_is_read(pairs, convert, save):
    save(pairs | {"mask": convert(pairs["mask"])}, "z.pt")
    assert_read("z.pt", pairs)


def test_a_mask_that_is_a_list_is_applied(pairs, update):
    torch.save(pairs | {"mask": pairs["mask"].tolist()}, "z.pt")
    assert command(FILES).status == 0
    assert_output(update(**pairs))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"mask": [[1, 0], [1]]}, "mask in z.pt is not a tensor, an array or a rectangular list"),
        ({"mask": np.array([["a"]])}, "mask in z.pt is not a tensor"),
        ({"mask": Trap()}, "mask in z.pt is not a tensor"),
        ({"mask": torch.ones(5, 5, device="meta")}, "has no values"),
        ({"token_mask": np.ones(5)}, "has token_mask, but a mask must be named"),
        ({"feats": {"mask": [1, 1]}}, "has feats.mask, but a mask must be named"),
    ],
)
def test_a_mask_that_cannot_be_used_is_not_dropped(pairs, extra, message):
    torch.save({"z": pairs["z"], **extra}, "z.pt")
    assert message in command("run --input z.pt").error


def test_settings_beside_z_are_no_mask(pairs):
    torch.save({"z": pairs["z"], "mask": None, "use_mask": False, "masked": ["A"]}, "z.pt")
    assert read_pairs(Path("z.pt"))[1] is None


@pytest.mark.parametrize("name", ["z.npz", "z.safetensors", "z.ckpt"])
@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_legacy,
        lambda pairs, file: torch.save(arrays(pairs), file),
        lambda pairs, file: file.write(safetensors.torch.save(pairs)),
        lambda pairs, file: np.savez(file, **arrays(pairs)),
        lambda pairs, file: np.savez_compressed(file, **arrays(pairs)),
    ],
    ids=["torch", "legacy", "arrays", "safetensors", "npz", "compressed"],
)
def test_every_format_under_any_name(pairs, save, name):
    with open(name, "wb") as file:
        save(pairs, file)
    assert_read(name, pairs)


def test_numpy_in_and_out(pairs, update):
    np.save("z.npy", pairs["z"].numpy())
    np.savez("weights.npz", **arrays(update.state_dict()))
    expected = update(pairs["z"], torch.ones(1, 5, 5)).numpy()
    for output in ("out.npy", "out.npz"):
        assert command("run --input z.npy --weights weights.npz --output", output).status == 0
    np.testing.assert_allclose(np.load("out.npy"), expected)
    with np.load("out.npz") as written:
        np.testing.assert_allclose(written["z"], expected)


class Config(dict):
    pass


class Schedule(list):
    pass


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_hyper_parameters_are_passed_over(update, save):
    """Lightning's are a subclass of dict. The older format holds a module's source, too."""
    activation = torch.nn.ReLU() if save is torch.save else torch.relu
    settings = Config(
        rate=np.float32(0.1),
        milestones=Schedule([10, 20]),
        recent=collections.deque([1.0]),
        counts=collections.defaultdict(int, steps=1),
        trunk=Config(data=Path("data"), activation=activation),
        options=argparse.Namespace(names=np.array(["a", None]), seeds={1}),
        code=Trap(),
    )
    settings.frozen = True
    save({"hyper_parameters": settings, "state_dict": update.state_dict()}, "weights.pt")
    expected = {f"state_dict.{key}": tensor for key, tensor in update.state_dict().items()}
    torch.testing.assert_close(reading.read_tensors(Path("weights.pt")), expected)
    assert not Path("ran").exists()


def save_zip(_, file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.write("z.pt")


def cut_short(save):
    def saved(pairs, file):
        save(pairs, file)
        file.truncate(file.tell() - 100)

    return saved


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda _, file: torch.save(Trap(), file, pickle_protocol=4), "pickle protocol 4"),
        (lambda _, file: pickle.dump(Trap(), file), "written by pickle, not by torch.save"),
        (lambda _, file: torch.save(Trap(os.mkdir, "ran"), file), "without running its code"),
        (lambda _, file: save_legacy(Trap(os.mkdir, "ran"), file), "without running its code"),
        (lambda _, file: np.save(file, {"z": Trap()}), "pickled Python objects"),
        (lambda _, file: np.savez(file, z=[Trap()]), "pickled Python objects"),
        (lambda pairs, file: np.savez(file, *arrays(pairs).values()), "it has arr_0, arr_1"),
        (lambda _, file: file.write(gzip.compress(b"z")), "compressed with gzip"),
        (lambda _, file: file.write(b"<!DOCTYPE html>"), "a web page"),
        (lambda _, file: file.write(b"1,2,3\n"), "not a safetensors, torch or NumPy file"),
        (save_zip, "a zip archive, not a torch or NumPy file"),
        (cut_short(torch.save), "damaged or incomplete"),
        (cut_short(save_legacy), "damaged or incomplete"),
        (cut_short(lambda pairs, file: np.save(file, pairs["z"])), "damaged or incomplete"),
        (cut_short(lambda p, file: file.write(safetensors.torch.save(p))), "damaged or incomplete"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_read_has_its_cause_named(pairs, save, message):
    with open("given", "wb") as file:
        save(pairs, file)
    assert message in command("run --input given").error
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_not_run():
    torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save("weights.pt")
    assert "a TorchScript program" in command(FILES).error
