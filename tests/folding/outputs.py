"""Compares the files that two runs of a command wrote."""

import json

import numpy as np
from biotite.structure.io import pdbx
from torch.utils import _pytree as pytree


def numbers_in(path):
    if path.suffix == ".cif":
        atoms = pdbx.get_structure(pdbx.CIFFile.read(path), model=1, extra_fields=["b_factor"])
        return {"coordinates": atoms.coord, "pLDDT": atoms.b_factor}
    if path.suffix == ".npz":
        return {
            name: x for name, x in np.load(path, allow_pickle=True).items() if x.dtype.kind == "f"
        }
    found = json.loads(path.read_text())
    leaves = pytree.tree_leaves_with_path(found, lambda x: isinstance(x, list))
    return {pytree.keystr(key): x for key, x in leaves if np.array(x).dtype.kind in "fib"}


def assert_same_files(ours, theirs, tolerance=1e-3, skipping=()):
    def names(folder):
        files = (x for x in folder.rglob("*") if x.suffix in (".cif", ".npz", ".json"))
        return sorted(x.relative_to(folder) for x in files if x.name not in skipping)

    assert names(ours) == names(theirs)
    assert any(name.suffix == ".cif" for name in names(ours))
    for name in names(ours):
        actual, expected = numbers_in(ours / name), numbers_in(theirs / name)
        assert list(actual) == list(expected)
        for key in expected:
            a, b = (np.array(each[key], np.float64) for each in (actual, expected))
            assert a.shape == b.shape, f"{key} of {name}"
            allowed = tolerance * max(np.abs(b).max(initial=0), 1e-2)
            np.testing.assert_allclose(a, b, rtol=0, atol=allowed, err_msg=f"{key} of {name}")
