"""Boltz's command has no option for its precision."""

from pytorch_lightning import Trainer

make = Trainer.__init__
Trainer.__init__ = lambda self, **keywords: make(self, **keywords | {"precision": 32})
