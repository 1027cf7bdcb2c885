"""Tiny random models of many architectures are converted, run, saved and loaded again."""

import copy

import pytest
import torch
from tiny_models import assert_same_state, auto_class, error, logits_of, tiny
from torch import nn

from matmux.torch import Experts, Linear, QuantizedWeight, convert

pytestmark = pytest.mark.filterwarnings("ignore:convert")

DENSE = (
    "bloom codegen cohere falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neox gptj granite llama "
    "mistral mpt olmo2 opt phi phi3 qwen2 qwen3 stablelm starcoder2 mamba falcon_mamba bart t5 albert "
    "bert deberta-v2 distilbert modernbert roberta"
)
WITH_EXPERTS = (
    "deepseek_v3 gpt_oss granitemoe jamba llama4_text longcat_flash mixtral olmoe phimoe qwen2_moe qwen3_moe"
)
OVERRIDES = {
    "codegen": {"n_head": 4},
    "deepseek_v3": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "longcat_flash": {"head_dim": 16, "num_layers": 1},
}

every_architecture = pytest.mark.parametrize("name", f"{DENSE} {WITH_EXPERTS}".split())


def with_real_values(model, original):
    """PyTorch's own layers, with the weights that `model` has been rounded to."""
    twin = copy.deepcopy(original)
    with torch.no_grad():
        for name, layer in model.named_modules():
            if isinstance(layer, Linear):
                twin.get_submodule(name).weight.copy_(layer.weight.T if layer.stored_k_by_n else layer.weight)
            if isinstance(layer, Experts):
                for key in layer.weight_names:
                    twin.get_submodule(name).get_parameter(key).copy_(layer.wide_tensor(key))
    return twin


@every_architecture
def test_it_is_converted_plain_and_quantised(device, name):
    original = tiny(name, **OVERRIDES.get(name, {})).to(device)
    expected = logits_of(original, device)

    plain = convert(copy.deepcopy(original))
    assert not [module for module in plain.modules() if type(module) is nn.Linear]
    assert_same_state(plain.state_dict(), original.state_dict())
    assert error(logits_of(plain, device), expected) < 1e-4

    model = convert(copy.deepcopy(original), fp8=True)
    quantized = [key for key, weight in model.named_parameters() if isinstance(weight, QuantizedWeight)]
    assert len(quantized) >= 4
    assert not [key for key in quantized if {"router", "gate"} & set(key.split("."))]
    assert not isinstance(model.get_output_embeddings().weight, QuantizedWeight)
    assert 0 < error(logits_of(model, device), expected) < 0.12


@every_architecture
def test_it_is_saved_for_a_reader_without_matmux(name, tmp_path):
    pytest.importorskip("compressed_tensors")
    original = tiny(name, **OVERRIDES.get(name, {}))
    model = convert(copy.deepcopy(original), fp8=True)
    model.save_pretrained(tmp_path)
    loaded = auto_class(model.config).from_pretrained(tmp_path)
    assert error(logits_of(loaded), logits_of(original)) < 0.12
    parameters = dict(loaded.named_parameters())
    for key, expected in with_real_values(model, original).named_parameters():
        # Some releases of transformers widen experts to BF16, whatever the model's type.
        allowed = (expected, expected.bfloat16().float()) if expected.dim() == 3 else (expected,)
        assert any(torch.equal(parameters[key], values) for values in allowed), key
