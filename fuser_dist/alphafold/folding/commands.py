"""The models' commands, and where each hands its features to its model."""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from fuser_dist import environment
from fuser_dist.alphafold.models.families import FAMILIES, Family
from fuser_dist.errors import FuserError

Step = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class _Stopped(BaseException):
    """Not an `Exception`, so that it passes the command's handlers."""


@dataclass(frozen=True)
class Command:
    package: str
    step: str
    """The method that predicts one input."""
    transfer: str
    """The function that would move all the features to one device, and returns them."""
    unread_features: tuple[str, ...] = ()
    """Labels for training."""
    unread_results: str = "$^"
    """A pattern for the paths of tiled results that are never written."""
    line: tuple[str, ...] = ()
    """As the user typed it."""
    in_bfloat16: bool = False

    @property
    def family(self) -> Family:
        return FAMILIES[self.package]

    @property
    def method(self) -> str:
        return self.step.rpartition(".")[2]

    def run(self, step: Step) -> int:
        """Returns the command's exit status. `step` is called in place of the model's own."""
        with mock.patch.object(sys, "argv", list(self.line)):
            # Protenix would else build an extension, which we do not call.
            environment.set_defaults({"LAYERNORM_TYPE": "torch"})
            main = _script(self.line[0]).load()
            with self._intercepted(step):
                try:
                    status = main()
                except SystemExit as leaving:
                    status = leaving.code
        if not isinstance(status, int | None):
            print(status, file=sys.stderr)
        return status if isinstance(status, int) else int(status is not None)

    def on_first_input(self, step: Step) -> Any:
        """What `step` returns for the model's first call, at which the command is stopped."""

        def stopping(*call: Any) -> None:
            with torch.inference_mode(False):
                raise _Stopped(step(*call))

        try:
            status = self.run(stopping)
        except _Stopped as stopped:
            return stopped.args[0]
        raise FuserError(f"{self.line[0]} ended with status {status}, and made no prediction")

    @contextmanager
    def _intercepted(self, step: Step) -> Iterator[None]:
        own, is_within = self._resolve(self.step), False

        @functools.wraps(own)
        def intercept(model: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
            nonlocal is_within
            if is_within:
                return own(model, *arguments, **keywords)
            is_within = True
            try:
                return step(model, arguments, keywords)
            finally:
                is_within = False

        def stay(*arguments: Any, **_: Any) -> Any:
            return next(x for x in arguments if isinstance(x, dict))

        self._resolve(self.transfer)
        with ExitStack() as patches:
            patches.enter_context(mock.patch(self.step, intercept))
            patches.enter_context(mock.patch(self.transfer, stay))
            yield

    def _resolve(self, name: str) -> Any:
        try:
            return pkgutil.resolve_name(name)
        except (AttributeError, ModuleNotFoundError) as error:
            version = importlib.metadata.version(self.package)
            raise FuserError(
                f"{self.package} {version} has no {name}, through which fold takes its model: "
                f"{error}"
            ) from error


_COMMANDS = {
    "boltz": Command(
        "boltz",
        step="boltz.model.models.boltz2.Boltz2.predict_step",
        transfer="boltz.data.module.inferencev2.Boltz2InferenceDataModule.transfer_batch_to_device",
        unread_features=("disto_target", "r_set_to_rep_atom", "token_to_center_atom"),
        unread_results=r"\['z'\]",
    ),
    "run_openfold": Command(
        "openfold3",
        step="openfold3.projects.of3_all_atom.runner.OpenFold3AllAtom.predict_step",
        transfer="openfold3.core.data.framework.data_module.DataModule.transfer_batch_to_device",
        unread_results=r"\[0\].*|.*(zij_trunk|_logits).*",
    ),
    "protenix": Command(
        "protenix",
        step="protenix.model.protenix.Protenix.forward",
        transfer="runner.inference.to_device",
        unread_features=("bond_mask",),
        unread_results=r"\[0\]\['(pae|pde|contact_probs)'\]",
    ),
}


def command_of(line: Sequence[str]) -> Command:
    name = Path(line[0]).name if line else ""
    if name not in _COMMANDS:
        raise FuserError(
            "fold goes before `boltz predict`, `run_openfold predict` or `protenix pred`"
            + (f", not before {line[0]}" if line else "")
        )
    _script(name)
    command = replace(_COMMANDS[name], line=(name, *line[1:]))
    if name != "boltz":
        return command
    options = [part for each in line for part in each.split("=", 1)]
    given = dict(itertools.pairwise(options))
    if given.get("--model") == "boltz1":
        raise FuserError("fold knows Boltz-2, and not Boltz-1")
    if given.get("--devices", "1") != "1":
        raise FuserError("leave out --devices: fold gives each input to all the GPUs")
    return replace(command, unread_results="$^") if "--write_embeddings" in line else command


def _script(name: str) -> importlib.metadata.EntryPoint:
    for script in importlib.metadata.entry_points(group="console_scripts", name=name):
        return script
    raise FuserError(f"{name} is not installed in the environment of fuser-dist")
