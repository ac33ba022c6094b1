"""Sets what the commands have no option for: Boltz's precision, and Protenix's depth."""

import os

if os.environ.get("FOLDING_TEST") == "boltz" and os.environ.get("FOLDING_PRECISION") != "own":
    from pytorch_lightning import Trainer

    make = Trainer.__init__
    Trainer.__init__ = lambda self, **keywords: make(self, **keywords | {"precision": 32})

if os.environ.get("FOLDING_TEST") == "protenix":
    from configs.configs_model_type import model_configs

    one = {"n_blocks": 1}
    model_configs["protenix_base_default_v1.0.0"]["model"].update(
        pairformer={"n_blocks": 2},
        msa_module={"n_blocks": 2},
        confidence_head=one,
        diffusion_module={"atom_encoder": one, "transformer": one, "atom_decoder": one},
    )
