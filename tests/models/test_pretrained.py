import pytest
import torch

import fuser_dist
from tests.models.pretrained import MODELS, assert_same, expected_of, load, step


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients(name):
    model, batch = load(name)
    expected, compiled = expected_of(model, batch), fuser_dist.compile(model)
    for _ in range(2):
        assert_same(step(compiled, batch), expected)
    if torch.__version__ >= "2.13":  # An older Dynamo cannot follow transformers' caches.
        assert "runs in Python" not in str(compiled.explain(**batch))


def test_generation_with_the_default_cache(compilations):
    model, batch = load("gpt2")
    prompt = {"input_ids": batch["input_ids"][:1, :5], "max_new_tokens": 3}
    assert torch.equal(fuser_dist.compile(model).generate(**prompt), model.generate(**prompt))
    assert len(compilations) >= 3
