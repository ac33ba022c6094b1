"""Pretrained language models from the hub, unmodified."""

import copy
from unittest import mock

import torch.nn.functional as F
import transformers
from torch.distributed.tensor import DTensor

from tests.ranks import DEVICE, assert_near

MODELS = {
    "gpt2": (transformers.AutoModelForCausalLM, "openai-community/gpt2"),
    "bert": (transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased"),
}
TEXTS = ["Proteins fold into the shapes that let them work.", "A pair of tokens."]


def load(name):
    """The model, and a padded batch with its labels."""
    kind, path = MODELS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = dict(tokenizer(TEXTS, return_tensors="pt", padding=True).to(DEVICE))
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    return kind.from_pretrained(path).to(DEVICE), batch


def step(model, batch):
    """The logits, the loss and the gradients, all whole."""
    model.zero_grad()
    out = model(**batch)
    out.loss.backward()
    seen = {"logits": out.logits, "loss": out.loss}
    seen |= {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: (x.full_tensor() if isinstance(x, DTensor) else x) for name, x in seen.items()}


def expected_of(model, batch):
    """With the loss in float64. On some CPUs torch's float32 sum over a vocabulary is off by 1e-5,
    and GPT-2's gradients then by 2e-3."""
    cross_entropy = F.cross_entropy

    def in_float64(logits, *arguments, **keywords):
        return cross_entropy(logits.double(), *arguments, **keywords)

    with mock.patch.object(F, "cross_entropy", in_float64):
        return step(copy.deepcopy(model), batch)


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, x in expected.items():
        assert_near(actual[name].detach(), x.detach(), 1e-3, name)
