"""Converted models with transformers' checkpoints, compressed-tensors, PEFT and accelerate."""

import copy
import itertools
import json

import peft
import pytest
import torch
import transformers
from accelerate import cpu_offload, dispatch_model
from four_bits import nibbles
from packers import calibrate
from safetensors.torch import load_file
from tiny_models import assert_same_state, error, logits_of, tiny
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear
from transformers.integrations.finegrained_fp8 import FP8Linear

from matmux.torch import Linear, QuantizedWeight, convert

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
WIDE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "head_dim": 64,
}  # Enough for more than one block of scales.


@pytest.fixture
def compressed_tensors():
    return pytest.importorskip("compressed_tensors")


def count_quantized(model):
    return sum(isinstance(weight, QuantizedWeight) for weight in model.parameters())


def saved_config(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.usefixtures("compressed_tensors")
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", ["tensor", "channel", "block"])
def test_a_quantised_model_is_saved_and_loaded_bit_for_bit(scheme, dtype, has_run, tmp_path):
    model = convert(tiny("llama", dtype, **WIDE), fp8=scheme)
    for folder in (tmp_path / "first", tmp_path / "again"):
        model.save_pretrained(folder, max_shard_size="100KB")
        assert saved_config(folder)["quant_method"] == "compressed-tensors"
        loaded = AutoModelForCausalLM.from_pretrained(folder)
        if has_run:  # compressed-tensors widens the weights in the first forward pass.
            assert error(logits_of(loaded), logits_of(model)) < 0.05
        assert count_quantized(convert(loaded)) == 14
        assert torch.equal(logits_of(loaded), logits_of(model))
        model = loaded


@pytest.mark.usefixtures("compressed_tensors")
def test_a_part_that_was_converted_by_itself_is_saved_with_its_model(tmp_path):
    model = tiny("llama")
    convert(model.model.layers[1].mlp, fp8=True)
    model.save_pretrained(tmp_path)
    assert sum(tensor.dtype == E4M3 for tensor in load_file(tmp_path / "model.safetensors").values()) == 3
    assert torch.equal(
        logits_of(convert(AutoModelForCausalLM.from_pretrained(tmp_path))), logits_of(convert(model))
    )
    headless = convert(transformers.AutoModel.from_pretrained(tmp_path))
    assert torch.equal(headless.layers[1].mlp.up_proj.weight, model.model.layers[1].mlp.up_proj.weight)


def test_saving_leaves_the_model_and_its_config_as_they_were(tmp_path):
    model = convert(tiny("llama"), fp8="tensor")
    before = model.state_dict()
    model.save_pretrained(tmp_path / "quantised")
    assert_same_state(model.state_dict(), before)
    type(model)(model.config).save_pretrained(tmp_path / "wide")
    assert saved_config(tmp_path / "quantised")["format"] == "float-quantized"
    assert saved_config(tmp_path / "wide") is None


def compressed_llama(groups, folder, calibrate=None):
    """A checkpoint that compressed-tensors itself has written."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = tiny("llama", BF16, **WIDE)
    expected = logits_of(model)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, tensor in model.named_parameters():
        if calibrate and name.endswith("weight_scale"):
            calibrate(model.get_submodule(name.rpartition(".")[0]))
        elif not calibrate and name.endswith("_scale"):
            weights = model.get_submodule(name.rpartition(".")[0]).quantization_scheme.weights
            largest_code = 448 if weights.type == "float" else 2 ** (weights.num_bits - 1)
            peak = 0.1 if name.endswith("weight_scale") else 8
            tensor.data.uniform_(peak / largest_code, 1.5 * peak / largest_code)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expected


@pytest.mark.usefixtures("compressed_tensors")
@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8"])
def test_a_compressed_tensors_model_is_moved_whole(device, preset, tmp_path, capsys):
    expected = compressed_llama({preset: ["Linear"]}, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    before = model.state_dict()
    assert count_quantized(convert(model)) == 14
    assert "moved 100.0% of the weight bytes, in 15 layers" in capsys.readouterr().err
    assert_same_state(model.state_dict(), before)
    model.load_state_dict(before)
    assert_same_state(model.state_dict(), before)
    assert error(logits_of(model, device).cpu(), expected) < 0.1
    assert not model._forward_pre_hooks


@pytest.mark.usefixtures("compressed_tensors")
@pytest.mark.parametrize(("preset", "words"), [("W3A16", "3-bit weights"), ("W6A16", "6-bit")])
def test_a_scheme_that_we_cannot_run_is_left_and_named(preset, words, tmp_path):
    compressed_llama({preset: ["re:.*self_attn.*proj"], "FP8_DYNAMIC": ["re:.*mlp.*proj"]}, tmp_path)
    expected = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path))
    with pytest.warns(UserWarning, match=f"{words}.*q_proj"):
        model = convert(AutoModelForCausalLM.from_pretrained(tmp_path), fp8=True)
    assert error(logits_of(model), expected) < 0.05
    assert count_quantized(model) == 6


@pytest.mark.usefixtures("compressed_tensors")
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W4AFP8", "W8A16", "NVFP4A16", "MXFP4A16"])
def test_a_packed_compressed_tensors_model_is_moved_and_saved_unchanged(device, preset, has_run, tmp_path):
    compressed_llama({preset: ["Linear"]}, tmp_path, calibrate)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    before = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    expected = logits_of(
        model if has_run else AutoModelForCausalLM.from_pretrained(tmp_path).to(device), device
    )
    assert count_quantized(convert(model)) == 14
    assert error(logits_of(model, device), expected) < (0.08 if preset == "W4AFP8" else 0.02)
    model.save_pretrained(tmp_path / "again")
    saved = load_file(tmp_path / "again" / "model.safetensors")
    if has_run and "FP4" in preset:  # compressed-tensors drops the sign of a zero when it packs again.
        for state, name in itertools.product((saved, before), [name for name in before if "packed" in name]):
            state[name] = (codes := nibbles(state[name])).where(codes != 8, 0)
    assert_same_state(saved, before)
    assert saved_config(tmp_path / "again")["quantization_status"] == "compressed"


@pytest.mark.usefixtures("compressed_tensors")
@pytest.mark.parametrize("width", [128, 192])  # The second ends in a partial group.
@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_a_packed_model_is_saved_and_loaded_bit_for_bit(format, width, tmp_path):
    model = convert(tiny("llama", BF16, **WIDE | {"hidden_size": width}), weights=format)
    model.save_pretrained(tmp_path)
    assert sum(name.endswith("weight_packed") for name in load_file(tmp_path / "model.safetensors")) == 14
    assert error(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path)), logits_of(model)) < 0.02
    loaded = convert(AutoModelForCausalLM.from_pretrained(tmp_path))
    for ours, theirs in zip(model.parameters(), loaded.parameters(), strict=True):
        assert type(ours) is type(theirs)
        assert torch.equal(*(p.dequantize() if isinstance(p, QuantizedWeight) else p for p in (ours, theirs)))
    if format == "nvfp4":  # Engines fuse these, and keep one global scale.
        state = loaded.model.layers[0].self_attn.state_dict()
        assert len({state[f"{name}_proj.weight_global_scale"].item() for name in "qkv"}) == 1


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_lossless_model_is_saved_as_an_ordinary_one(device, name, tmp_path):
    original = tiny(name, BF16, **(WIDE if name == "llama" else {"n_embd": 128})).to(device)
    model = convert(copy.deepcopy(original), weights="lossless")
    assert count_quantized(model) == (15 if name == "llama" else 8)  # GPT-2's head is tied.
    assert_same_state(model.state_dict(), original.state_dict())
    assert error(logits_of(model, device), logits_of(original, device)) < 0.02
    model.save_pretrained(tmp_path)
    assert saved_config(tmp_path) is None
    assert_same_state(
        AutoModelForCausalLM.from_pretrained(tmp_path).to(device).state_dict(), original.state_dict()
    )


def fp8_linear(size=192, **options):
    layer = FP8Linear(size, size, **options)
    layer.weight.data = torch.randn(size, size).to(E4M3)
    layer.weight_scale_inv.data = (2.0 ** torch.randint(-3, 3, layer.weight_scale_inv.shape)).to(
        layer.weight_scale_inv.dtype
    )
    return layer


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": (128, 128)},
        {"block_size": (128, 128), "scale_fmt": "ue8m0"},
        {"activation_scheme": "static"},
    ],
)
def test_transformers_fp8_layer_keeps_its_state_dict(options):
    original, other = (fp8_linear(**options) for _ in range(2))
    layer = convert(original)
    assert isinstance(layer.weight, QuantizedWeight)
    assert_same_state(layer.state_dict(), original.state_dict())
    layer.load_state_dict(other.state_dict())
    assert_same_state(layer.state_dict(), other.state_dict())


def test_fbgemms_layer_keeps_the_bound_that_its_state_dict_lacks():
    original = FbgemmFp8Linear(2, 2, bias=False)
    original.weight.data, original.weight_scale.data = torch.eye(2).to(E4M3), torch.ones(2, 1)
    original.input_scale_ub.fill_(448)
    layer = convert(original)
    layer.load_state_dict(original.state_dict())
    assert_same_state(layer.state_dict(), original.state_dict())
    assert layer(torch.tensor([1e6, 2.0])).tolist() == [448, 2]


def test_transformers_fp8_layer_is_refused_with_what_we_cannot_apply():
    with pytest.raises(ValueError, match=r"0\.block_size must be 128 by 128, but it is \(96, 96\)"):
        convert(nn.Sequential(fp8_linear(block_size=(96, 96))))
    layer = fp8_linear()
    layer.register_buffer("pre_quant_scale", torch.ones(192))
    with pytest.raises(ValueError, match="pre_quant_scale"):
        convert(layer)


def with_lora(model, **options):
    torch.manual_seed(2)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_adapters_run_and_merge_or_refuse(name, fp8, convert_first, use_dora):
    original = tiny(name)
    expected = logits_of(with_lora(copy.deepcopy(original), use_dora=use_dora))
    assert error(logits_of(original), expected) > 0.2
    if convert_first:
        model = with_lora(convert(original, fp8=fp8), use_dora=use_dora)
    else:
        model = convert(with_lora(original, use_dora=use_dora), fp8=fp8)
    adapted = logits_of(model)
    assert error(adapted, expected) < (0.06 if fp8 else 1e-5)
    assert not [key for key, module in model.named_modules() if "lora" in key and isinstance(module, Linear)]
    if not fp8:
        assert error(logits_of(model.merge_and_unload()), expected) < 1e-5
        return
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match=r"Merge adapters before convert\(\)"):
            model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits_of(model), adapted)


def two_places(first, second):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], first)
    return places | {"model.layers.1": second, "lm_head": first}


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("fp8", [False, True])
def test_every_resident_layer_of_a_device_map_is_moved(device, fp8, tmp_path):
    original = tiny("llama")
    original.save_pretrained(tmp_path)
    places = two_places(0 if device == "cuda" else "cpu", "disk")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "disk"
    )
    with pytest.warns(UserWarning, match="are offloaded"):
        convert(model, fp8=fp8)
    assert sum(isinstance(module, Linear) for module in model.modules()) == 8
    assert count_quantized(model) == (7 if fp8 else 0)
    assert hasattr(model.model.layers[0].mlp.up_proj, "_hf_hook")
    assert error(logits_of(model), logits_of(original)) < (0.05 if fp8 else 1e-5)
    model.save_pretrained(tmp_path / "again")
    assert (saved_config(tmp_path / "again") is not None) == fp8


def test_a_quantised_model_is_dispatched_to_a_gpu_and_the_cpu(gpu):
    model = convert(tiny("llama"), fp8=True)
    expected = logits_of(model)
    dispatch_model(model, two_places(0, "cpu"), main_device="cpu")
    assert model.model.layers[0].mlp.up_proj.weight.is_cuda
    assert error(logits_of(model), expected) < 0.03


def test_offloading_a_quantised_layer_is_refused():
    model = cpu_offload(convert(tiny("llama"), fp8=True), execution_device="cpu")
    with pytest.raises(TypeError, match=r"call convert\(\) after"):
        logits_of(model)
