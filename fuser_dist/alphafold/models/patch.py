"""What stands in for the `forward` of a model's block or stack."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from fuser_dist.alphafold.models.changes import Changes
from fuser_dist.alphafold.pairformer import PairformerBlock
from fuser_dist.errors import Unsupported
from fuser_dist.runtime.compiled import Compiled, shard
from fuser_dist.runtime.tracing import Options


@dataclass(frozen=True)
class Placer:
    mesh: DeviceMesh | None
    options: Options

    def __deepcopy__(self, memo: object) -> Placer:
        return self

    def tiled(self, z: torch.Tensor) -> torch.Tensor:
        """One axis takes the rows, two the rows and columns, and three the batch as well."""
        if self.mesh is None or isinstance(z, DTensor):
            return z
        rows, columns = Shard(z.ndim - 3), Shard(z.ndim - 2)
        batch = Shard(0) if z.ndim > 3 else Replicate()
        placements = [batch, rows, columns][self.mesh.ndim < 3 :][: self.mesh.ndim]
        return shard(z, self.mesh, placements)

    def agreed(self, drawn: torch.Tensor) -> torch.Tensor:
        """The first rank's, in case the ranks were seeded apart."""
        if self.mesh is None:
            return drawn
        return distribute_tensor(drawn.contiguous(), self.mesh).to_local()


def like(result: Any, given: Any) -> Any:
    """`result`, whole unless the caller gave a DTensor."""
    is_gathered = isinstance(result, DTensor) and not isinstance(given, DTensor)
    return result.full_tensor() if is_gathered else result


class Patch:
    is_stack: ClassVar[bool] = False

    def __init__(self, module: nn.Module, placer: Placer) -> None:
        self.module: Any = module
        self.placer = placer

    def install(self) -> None:
        self.module.forward = self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = inspect.signature(type(self.module).forward)
        bound = forward.bind(self.module, *arguments, **keywords)
        bound.apply_defaults()
        return self.run({name: x for name, x in bound.arguments.items() if name != "self"})

    def run(self, given: dict[str, Any]) -> Any:
        """`given` has every argument of the model's own `forward`, by name."""
        raise NotImplementedError


class StackPatch(Patch):
    """The model's own loop, checkpoints and all, on a z that is tiled once."""

    is_stack = True
    pairs: ClassVar[str] = "z"

    def run(self, given: dict[str, Any]) -> Any:
        z = given[self.pairs]
        given[self.pairs] = self.placer.tiled(z)
        if "chunk_size" in given:
            # Otherwise the stack would time its first block at several sizes, which it ignores.
            given["chunk_size"] = None
        result = type(self.module).forward(self.module, **given)
        return (result[0], like(result[1], z)) if isinstance(result, tuple) else like(result, z)


class BlockPatch(Patch):
    """Our block, compiled, on the model's own linear layers and the parameters of its norms."""

    def __init__(self, module: nn.Module, placer: Placer) -> None:
        super().__init__(module, placer)
        try:
            twin = self.twin()
        except AttributeError as error:
            raise Unsupported(
                f"{type(module).__name__} is not built as expected: {error}"
            ) from None
        known = set(map(id, twin.parameters()))
        if strays := [name for name, x in module.named_parameters() if id(x) not in known]:
            raise Unsupported(f"{type(module).__name__} has an unknown parameter, {strays[0]}")
        self.compiled = Compiled(twin, placer.options)
        self._changes = Changes(module, twin)
        self._changes.refuse()

    def twin(self) -> PairformerBlock:
        raise NotImplementedError

    def update(
        self,
        s: torch.Tensor | None,
        z: torch.Tensor,
        mask: torch.Tensor | None,
        pair_mask: torch.Tensor | None,
        scales: Sequence[torch.Tensor],
        masks_transitions: bool = False,
    ) -> tuple[Any, torch.Tensor]:
        self._changes.refuse()
        if self.module.training:
            scales = list(map(self.placer.agreed, scales))
        options = {"scales": scales, "masks_transitions": masks_transitions}
        new_s, new_z = self.compiled(s, self.placer.tiled(z), mask, pair_mask, **options)
        return like(new_s, s), like(new_z, z)


def row_dropout(z: torch.Tensor, rate: float, attention_first: bool = False) -> list[torch.Tensor]:
    """A block's four masks as OpenFold3 and Protenix draw them: one row, shared by all."""
    device = z.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else z.dtype
    ones = torch.ones(*z.shape[:-3], 1, *z.shape[-2:], dtype=dtype, device=z.device)
    masks = [nn.functional.dropout(ones, rate) for _ in range(4)]
    ending = 1 if attention_first else 3
    masks[ending] = masks[ending].transpose(-2, -3)
    return masks
