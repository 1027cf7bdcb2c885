"""Whole models, before and after `convert`."""

import copy
import runpy
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from tiny_models import error
from torch import nn

from bench.llama_decode import decode_step, graphed, random_llama
from matmux.torch import Linear, QuantizedWeight, convert

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def test_convert_shares_weights_and_leaves_what_it_cannot_match():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared, hooked = nn.Linear(8, 8), nn.Linear(8, 8)
    hooked.register_forward_hook(lambda _module, _input, output: -output)
    model = nn.Sequential(shared, Doubling(8, 8), hooked, nn.Sequential(nn.Linear(8, 8)), shared)
    expected, names = model(x := torch.randn(3, 8)), list(model.state_dict())
    with pytest.warns(UserWarning, match=r"have hooks, and are left as they are: \['2'\]"):
        assert convert(model, skip=["3"]) is model
    assert [name for name, module in model.named_modules() if isinstance(module, Linear)] == ["0"]
    assert model[4] is model[0]
    assert model[0].weight is shared.weight
    assert list(model.state_dict()) == names
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("fp8", [False, True])
def test_layers_that_share_a_weight_go_on_sharing_it(device, fp8):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    convert(model, fp8=fp8).to(device, torch.bfloat16).load_state_dict(model.state_dict())
    for twins in (model, copy.deepcopy(model)):
        assert twins[0].weight is twins[1].weight
        assert isinstance(twins[0].weight, QuantizedWeight) == fp8


def test_a_weight_that_is_tied_to_an_embedding_stays_wide():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    assert convert(model, fp8=True)[1].weight is model[0].weight


def test_convert_says_what_it_moved_and_what_it_left(capsys):
    model = nn.ModuleDict({"table": nn.Embedding(99, 8), "in": nn.Linear(10, 10), "out": nn.Linear(10, 10)})
    model["blocks"] = nn.ModuleList(nn.ModuleDict({"experts": nn.Bilinear(5, 5, 4)}) for _ in range(2))
    with pytest.warns(UserWarning, match=r"class Bilinear.*\['blocks\.\*\.experts'\] \(50.0% of") as caught:
        convert(model, skip="out")
    assert "'out'" not in str(caught[0].message)
    assert capsys.readouterr().err == "matmux: moved 25.0% of the weight bytes, in 1 layer\n"
    convert(nn.Linear(8, 8), quiet=True)
    assert not capsys.readouterr().err


def test_a_layer_that_holds_more_than_we_know_is_left():
    layer = nn.Linear(8, 8)
    layer.register_buffer("pre_quant_scale", torch.ones(8))
    with pytest.warns(UserWarning, match="also hold pre_quant_scale"):
        assert convert(layer) is layer


def test_fp32_patterns_are_searched_in_the_names_of_parameters():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("q_proj", "wo_b", "head", "gate", "gate_proj")})
    model._keep_in_fp32_modules, model._keep_in_fp32_modules_strict = ["wo"], ["he*.weight"]
    convert(model, fp8=True)
    assert [name for name, layer in model.items() if layer.weight_scale is not None] == [
        "q_proj",
        "gate_proj",
    ]


@pytest.mark.filterwarnings("ignore:convert", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize("padded", [False, True])
def test_pytorchs_encoder_whose_fused_path_reads_the_weights(device, padded):
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, device=device)
    original, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 64, device=device)
    mask = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device) if padded else None
    model = convert(copy.deepcopy(original), fp8=True)
    assert 0 < error(model(x, src_key_padding_mask=mask), original(x, src_key_padding_mask=mask)) < 0.05


def test_a_refused_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).double())
    with pytest.raises(TypeError, match=r"1\.weight must be .* but it is torch\.float64"):
        convert(model, fp8=True)
    with pytest.raises(ValueError, match="fp8 and weights exclude each other"):
        convert(model, fp8=True, weights="int4")
    with pytest.raises(ValueError, match="group must be a multiple of 32"):
        convert(model, weights="int4", group=48)
    with pytest.raises(TypeError, match="is for a model in bfloat16"):
        convert(model, weights="lossless", skip="1")
    model[0].weight[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"0\.weight holds Inf or NaN"):
        convert(model, weights="int4", skip="1")
    with pytest.raises(ValueError, match=r"it has no \['lm_haed'\]"):
        convert(model, skip=["1", "lm_haed"])
    assert [(type(layer), layer.weight.itemsize) for layer in model] == [(nn.Linear, 4), (nn.Linear, 8)]


@pytest.mark.parametrize("fp8", [False, True])
def test_gpt2_whose_weights_are_transposed(device, fp8):
    config = transformers.GPT2Config(
        n_embd=64, n_head=2, n_layer=2, vocab_size=100, bos_token_id=0, eos_token_id=0
    )
    original, tokens = (
        transformers.GPT2LMHeadModel(config).to(device).eval(),
        torch.randint(100, (2, 9), device=device),
    )
    model = convert(copy.deepcopy(original), fp8=fp8)
    model.load_state_dict(original.state_dict())
    assert sum(isinstance(module, Linear) for module in model.modules()) == 9
    assert model.lm_head.weight is model.transformer.wte.weight
    assert error(model(tokens).logits, original(tokens).logits) < (0.05 if fp8 else 1e-5)


@pytest.mark.parametrize("fp8", [False, True])
def test_llama_matches_eagerly_compiled_and_graphed(device, fp8):
    """On a GPU, at the width of Llama 8B."""
    narrow = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 500}
    original = random_llama(2, device, **(narrow if device == "cpu" else {}))
    model = convert(copy.deepcopy(original), fp8=fp8)
    step, expected = decode_step(model, 4), decode_step(original, 4)()
    # FP8's rounding errors build up through a model, so each layer is also held against its own input.
    errors = []
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    hooks = [
        layer.register_forward_hook(lambda own, x, y: errors.append(error(y, simulated(own, *x))))
        for layer in layers
    ]
    step()
    assert len(errors) == 15
    assert max(errors) < 0.005
    for hook in hooks:
        hook.remove()
    torch._dynamo.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for variant in (step, compiled):
        logits = variant()
        print(f"relative error {error(logits, expected):.4f}")
        assert error(logits, expected) < (0.25 if fp8 else 0.02)
        if device == "cuda":
            assert torch.equal(graphed(variant)(), logits)


def simulated(layer, x):
    if layer.weight_scale is None:
        return x.float() @ layer.weight.float().T
    scale = x.float().abs().amax(-1, keepdim=True).double().div(448).float()
    q = (x * scale.reciprocal()).to(torch.float8_e4m3fn)
    return (q.float() * scale) @ layer.weight.float().T


@pytest.fixture(scope="module")
def pretrained():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    except OSError as failure:
        pytest.skip(f"{PRETRAINED} cannot be downloaded: {failure}")
    text = topics["execmodel"]  # a chapter of Python's own manual
    return model, transformers.AutoTokenizer.from_pretrained(PRETRAINED)(text, return_tensors="pt").input_ids[
        :, :1024
    ]


def test_a_pretrained_model_keeps_its_logits_and_its_perplexity(pretrained):
    model, tokens = pretrained
    original = model(tokens, labels=tokens)
    logits = convert(model)(tokens).logits
    ratio = (convert(model, fp8=True)(tokens, labels=tokens).loss - original.loss).exp().item()
    print(f"logits differ by {(logits - original.logits).abs().max():.1e}")
    print(f"perplexity {original.loss.exp():.2f}, times {ratio:.4f} in FP8")
    assert (
        sum(isinstance(p, QuantizedWeight) for p in model.parameters()) == 7 * model.config.num_hidden_layers
    )
    torch.testing.assert_close(logits, original.logits, atol=1e-3, rtol=1e-4)
    assert abs(ratio - 1) < 0.03


@pytest.fixture
def pretrained_bf16(pretrained):
    return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.bfloat16)


def test_a_pretrained_model_in_int4_writes_what_its_dequantised_twin_does(pretrained_bf16):
    model, twin = convert(copy.deepcopy(pretrained_bf16), weights="int4", group=32), pretrained_bf16.float()
    for name, weight in model.named_parameters():
        if isinstance(weight, QuantizedWeight):
            twin.get_parameter(name).copy_(weight.dequantize())
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    prompt = tokenizer("The capital of France is", return_tensors="pt").input_ids
    written = model.generate(prompt, max_new_tokens=6, do_sample=False)
    assert "Paris" in tokenizer.decode(written[0])
    expected = twin(written).logits
    assert error(model(written).logits, expected) < 0.05  # BF16 activations
    assert error(model.float()(written).logits, expected) < 1e-4


def test_a_pretrained_model_is_kept_losslessly_in_76_percent(pretrained_bf16):
    original, tokens = pretrained_bf16, torch.arange(100, 108)[None]
    model = convert(copy.deepcopy(original), weights="lossless")
    layers = [layer for layer in model.model.layers.modules() if isinstance(layer, Linear)]
    share = sum(getattr(layer.weight, "memory", layer.weight).nbytes for layer in layers)
    share /= sum(2 * layer.weight.numel() for layer in layers)
    print(
        f"{share:.2%} of the bytes; {sum(isinstance(each.weight, QuantizedWeight) for each in layers)} packed"
    )
    assert share <= 0.76
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for (name, bits), expected in zip(
        model.state_dict().items(), original.state_dict().values(), strict=True
    ):
        assert torch.equal(bits.view(torch.int16), expected.view(torch.int16)), name
    assert error(model(tokens).logits, original(tokens).logits) < 0.05


@pytest.mark.usefixtures("pretrained")
def test_the_example_answers(monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["generate.py", "What is the capital of France?", "--fp8", "--tokens", "12"]
    )
    runpy.run_path(Path(__file__).parents[2] / "examples" / "generate.py", run_name="__main__")
    assert "Paris" in capsys.readouterr().out
