"""Compares a compiled call on real ranks with PyTorch on the whole tensors."""

import copy

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils import _pytree as pytree

import fuser_dist
from tests.ranks import DEVICE, assert_near, cotangent_for, reference


def tile(tensor, mesh, placements):
    """Every rank has drawn the same tensor, so nothing is sent."""
    whole = tensor.detach().to(DEVICE)
    if placements is not None:
        whole = distribute_tensor(whole, mesh, placements, src_data_rank=None)
    return whole.requires_grad_(tensor.requires_grad)


def assert_tiles_near(actual, expected, tolerance=None):
    """Each rank checks its own tile, relative to the largest value of the whole."""
    if isinstance(actual, DTensor):
        assert actual.shape == expected.shape
        own = tile(expected, actual.device_mesh, actual.placements).to_local().cpu()
        largest = expected.abs().max()[None]
        actual = torch.cat([actual.to_local().detach().cpu().flatten(), largest.to(actual.dtype)])
        expected = torch.cat([own.detach().flatten(), largest])
    assert_near(actual.detach().cpu(), expected, tolerance)


def check(function, arguments, placements, mesh, tolerance=None, wide=True, **options):
    """Returns the outputs."""
    outputs, gradients = reference(function, arguments, wide)
    tiles = [tile(x, mesh, each) for x, each in zip(arguments, placements, strict=True)]
    pairs = list(zip(arguments, tiles, strict=True))
    if isinstance(function, torch.nn.Module):
        original, function = function, copy.deepcopy(function).to(DEVICE)
        pairs += zip(original.parameters(), function.parameters(), strict=True)
    results = pytree.tree_leaves(fuser_dist.compile(function, **options)(*tiles))
    for result, expected in zip(results, outputs, strict=True):
        assert_tiles_near(result, expected, tolerance)
    trained = [
        (x, tile(cotangent_for(x, i), mesh, x.placements))
        for i, x in enumerate(results)
        if x.requires_grad
    ]
    if trained:
        torch.autograd.backward(*zip(*trained, strict=True))
    for whole, own in pairs:
        if id(whole) in gradients:
            assert_tiles_near(own.grad, gradients[id(whole)], tolerance)
            assert getattr(own.grad, "placements", None) == getattr(own, "placements", None)
    return results
