"""Tiny mixture-of-experts models, converted, compiled, saved and loaded."""

import copy
import json

import pytest
import torch
import transformers
from packers import awq, compressed, gptq, modelopt
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_state, error, logits_of, tiny
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from matmux.torch import QuantizedWeight, convert, from_pretrained

BF16 = torch.bfloat16
SIZES = {
    "qwen3_moe": {"moe_intermediate_size": 128},
    "mixtral": {},
    "deepseek_v3": {"moe_intermediate_size": 128, "head_dim": 16},
    "gpt_oss": {"swiglu_limit": 0.25},
}
FORMS = [{"weights": name} for name in ("int4", "mxfp4", "nvfp4", "lossless")] + [
    {"fp8": True},
    {"fp8": "block"},
]

every_model = pytest.mark.parametrize("name", SIZES)
pytestmark = pytest.mark.filterwarnings("error:convert")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def model_of(name, dtype=BF16):
    model = tiny(name, dtype, hidden_size=256, **SIZES[name])
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.normal_(std=0.1)
    return model


def experts_of(model):
    return model.model.layers[-1].mlp.experts


def inputs_for(device, dtype=BF16):
    random = torch.Generator().manual_seed(1)
    x, (weights, ids) = torch.randn(9, 256, generator=random), torch.rand(9, 4, generator=random).topk(2)
    return x.to(device, dtype), ids.to(device), weights.to(device, dtype)


def values_of(model):
    return {key: p.clone().cpu() for key, p in model.named_parameters()}


class Products(TorchDispatchMode):
    """Notes the shapes of everything that PyTorch itself multiplies."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and "mm" in func.__name__:
            self.shapes |= {tuple(sorted(x.shape[-2:])) for x in args if isinstance(x, torch.Tensor)}
        return func(*args, **(kwargs or {}))


@every_model
def test_every_weight_runs_on_matmux_and_the_model_is_the_same(device, name, capsys):
    original = model_of(name, torch.float32).to(device)
    model = convert(convert(copy.deepcopy(original)))
    assert capsys.readouterr().err.count("moved 100.0%") == 2
    with Products() as products:
        logits = logits_of(model, device)
    assert not products.shapes & {tuple(sorted(p.shape[-2:])) for p in original.parameters()}
    assert error(logits, logits_of(original, device)) < 1e-5
    assert_same_state(model.state_dict(), original.state_dict())

    other = copy.deepcopy(model)
    for parameter in original.parameters():
        parameter.mul_(1.5)
    other.load_state_dict(original.state_dict())
    assert error(logits_of(other, device), logits_of(original, device)) < 1e-4
    assert torch.equal(logits_of(model, device), logits)


@every_model
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_quantised_experts_match_their_twin_and_load_their_state(device, name, form):
    twin = model_of(name).to(device)
    model = convert(copy.deepcopy(twin), **form)
    ours, theirs = experts_of(model), experts_of(twin)
    for key in ours.weight_names:
        assert isinstance(getattr(ours, key), QuantizedWeight)
        assert error(ours.wide_tensor(key), getattr(theirs, key)) <= (
            0 if "lossless" in form.values() else 0.13
        )
        getattr(theirs, key).copy_(ours.wide_tensor(key))
    expected = ours(*inputs_for(device))
    assert error(expected, theirs(*inputs_for(device))) < (0.07 if "fp8" in form else 0.015)

    loaded = copy.deepcopy(ours)
    loaded.load_state_dict({key: 2 * tensor for key, tensor in theirs.state_dict().items()})
    assert error(loaded(*inputs_for(device)), expected) > 0.5
    for key, tensor in ours.state_dict().items():  # As from many shards.
        assert not loaded.load_state_dict({key: tensor}, strict=False).unexpected_keys
    assert torch.equal(loaded.cpu().to(device)(*inputs_for(device)), expected)


@every_model
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_model_is_saved_for_transformers_and_for_us(name, form, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = convert(model_of(name), **form)
    model.save_pretrained(tmp_path)
    options = {}
    if (name, form) == ("gpt_oss", {"weights": "mxfp4"}):
        options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    expected, ours = values_of(model), from_pretrained(tmp_path)
    theirs = convert(AutoModelForCausalLM.from_pretrained(tmp_path, **options))
    for loaded in (ours, theirs):
        assert_same_state(values_of(loaded), expected)
    kept = [{"weights": "mxfp4"}] + ([] if name == "gpt_oss" else [{"weights": "int4"}, {"fp8": True}])
    assert isinstance(experts_of(ours).down_proj, QuantizedWeight) == (form in kept)
    if form in kept:
        ours.save_pretrained(tmp_path / "again")
        files = [load_file(folder / "model.safetensors") for folder in (tmp_path / "again", tmp_path)]
        assert_same_state(
            *({key: t for key, t in file.items() if "proj" in key or ".w" in key} for file in files)
        )


@pytest.mark.parametrize(
    ("name", "form"), [("deepseek_v3", {"fp8": "block"}), ("gpt_oss", {"weights": "mxfp4"})], ids=str
)
def test_a_block_compiles_whole_and_replays_in_a_graph(device, name, form):
    block = convert(model_of(name).to(device), **form).model.layers[-1].mlp
    torch._dynamo.reset()
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(block, fullgraph=True, **options)
    for _ in range(4):
        x = torch.randn(1, 6, 256, device=device, dtype=BF16)
        assert error(compiled(x)[0], block(x)[0]) < 0.01


@pytest.mark.parametrize("form", [{}, {"fp8": "block"}, {"weights": "int4"}], ids=str)
def test_a_batch_invariant_block_gives_a_token_the_same_bits_in_any_batch(device, form):
    model = convert(model_of("deepseek_v3").to(device), batch_invariant=True, **form)
    block, x = model.model.layers[-1].mlp, torch.randn(1, 150, 256, device=device, dtype=BF16)
    for part in (block, lambda x: block.gate(x)[0][None]):
        whole = part(x)
        for tokens in (slice(3, 4), slice(20, 37)):
            assert torch.equal(part(x[:, tokens]), whole[:, tokens])


def test_transformers_fp8_experts_keep_their_state_dict(device):
    from transformers.integrations.finegrained_fp8 import FP8Experts
    from transformers.integrations.moe import use_experts_implementation

    wide = convert(model_of("qwen3_moe"), fp8="block")
    state = {
        key.replace("_scale", "_scale_inv"): tensor for key, tensor in experts_of(wide).state_dict().items()
    }
    original = use_experts_implementation(type("FP8Experts", (FP8Experts,), {}))(
        wide.config, block_size=(128, 128)
    )
    original.load_state_dict(state)
    layer = convert(original.to(device))
    layer.load_state_dict(original.state_dict())
    assert_same_state(layer.state_dict(), original.state_dict())
    assert torch.equal(layer(*inputs_for(device)), experts_of(wide).to(device)(*inputs_for(device)))


def test_experts_that_compute_something_else_are_left():
    model = model_of("mixtral")
    first, second = (layer.mlp.experts for layer in model.model.layers)
    first._apply_gate = lambda both: (
        nn.functional.silu(both[..., : both.shape[-1] // 2]).clamp(max=50) * both.chunk(2, -1)[1]
    )
    second.act_fn = nn.GELU("tanh")
    with pytest.warns(UserWarning, match="have an activation that matmux does not"):
        convert(model)
    assert [getattr(layer.mlp.experts, "activation", None) for layer in model.model.layers] == [
        None,
        "geglu_tanh",
    ]


def write_checkpoint(model, packer, folder):
    """Writes `model` with each projection replaced by one of the packer's. Returns it with their values."""
    model.save_pretrained(folder)
    wide, packed = load_file(folder / "model.safetensors"), {}
    for key, weight in wide.items():
        packed[key] = weight
        if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            tensors, config, wide[key] = packer(*packed.pop(key).shape)
            packed |= {
                key.removesuffix("weight") + part: t.contiguous()
                for part, t in tensors.items()
                if part != "bias"
            }
    save_file(wide, folder / "model.safetensors")
    twin = copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder, dtype=BF16))
    (folder / "model.safetensors").unlink()
    save_file(packed, folder / "model.safetensors")
    if "quantization" in config:
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return twin


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize(
    "packer",
    [
        gptq,
        awq,
        lambda n, k: modelopt(n, k, "NVFP4"),
        lambda n, k: compressed(n, k, "W4A16_ASYM", group_size=32),
    ],
    ids=["gptq", "awq", "modelopt", "compressed-tensors"],
)
def test_a_checkpoint_loads_with_no_other_package(device, name, packer, tmp_path, caplog):
    twin = write_checkpoint(tiny(name, BF16), packer, tmp_path)
    transformers.logging.enable_propagation()
    model = from_pretrained(tmp_path, device_map=device)
    transformers.logging.disable_propagation()
    assert "UNEXPECTED" not in caplog.text
    assert sum(isinstance(p, QuantizedWeight) and p.device.type == device for p in model.parameters()) == (
        14 if name == "llama" else 12
    )
    assert_same_state(values_of(model), values_of(twin))
    assert model.generate(
        torch.tensor([[5, 6]], device=device), min_new_tokens=2, max_new_tokens=2
    ).shape == (1, 4)

    model.save_pretrained(tmp_path / "again")
    assert_same_state(values_of(from_pretrained(tmp_path / "again")), values_of(twin))
    if name == "llama":
        assert_same_state(
            *(load_file(folder / "model.safetensors") for folder in (tmp_path / "again", tmp_path))
        )


def test_a_checkpoint_that_we_cannot_run_is_refused(tmp_path):
    write_checkpoint(tiny("mixtral", BF16), lambda n, k: gptq(n, k, group=32, desc_act=True), tmp_path)
    with pytest.raises(ValueError, match="act-order"):
        from_pretrained(tmp_path)
