"""Writes checkpoints for vLLM, without matmux: small random models, and any model in a quantised format."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def smol_lm():
    """SmolLM2 with a fourth group of heads, all zeros, so that its heads divide between two ranks."""
    from huggingface_hub import hf_hub_download

    def fetch(name):
        return hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)

    config = json.loads(Path(fetch("config.json")).read_text())
    config |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
    tensors = load_file(fetch("model.safetensors"))
    for name, weight in tensors.items():
        if re.search("[qkv]_proj", name):
            tensors[name] = torch.nn.functional.pad(weight, (0, 0, 0, len(weight) // 3))
        elif "o_proj" in name:
            tensors[name] = torch.nn.functional.pad(weight, (0, weight.shape[1] // 3))
    return config, tensors, fetch("tokenizer.json")


def random_model(experts=0):
    """A Llama with biases, or a Qwen3 with experts. Each layer changes its input by about its own size."""
    hidden, inner, vocabulary, head = 512, 256 if experts else 1024, 1024, 128
    config = {
        "architectures": ["Qwen3MoeForCausalLM" if experts else "LlamaForCausalLM"],
        "model_type": "qwen3_moe" if experts else "llama",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
    }
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, spread=None):
        return torch.randn(shape, generator=generator) * (spread or shape[-1] ** -0.5)

    tensors = {
        "model.embed_tokens.weight": normal(vocabulary, hidden, spread=1),
        "model.norm.weight": 1 + normal(hidden, spread=0.2),
        "lm_head.weight": 2 * normal(vocabulary, hidden),
    }
    shapes = {"self_attn.q": (hidden, hidden), "self_attn.o": (hidden, hidden)}
    shapes |= {f"self_attn.{name}": (2 * head, hidden) for name in "kv"}
    for mlp in [f"mlp.experts.{index}" for index in range(experts)] or ["mlp"]:
        shapes |= {
            f"{mlp}.gate": (inner, hidden),
            f"{mlp}.up": (inner, hidden),
            f"{mlp}.down": (hidden, inner),
        }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if experts:
        config |= {"num_experts": experts, "num_experts_per_tok": 4, "moe_intermediate_size": inner}
        config |= {"norm_topk_prob": True}
        norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
    else:
        config |= {"attention_bias": True, "mlp_bias": True}
    for layer in ("model.layers.0", "model.layers.1"):
        for place, (name, shape) in enumerate(shapes.items()):
            # Pieces that vLLM fuses differ in size, and so in their scales.
            tensors[f"{layer}.{name}_proj.weight"] = normal(*shape) * (0.7, 1, 1.6, 1.2)[place % 4]
            if not experts:
                tensors[f"{layer}.{name}_proj.bias"] = normal(shape[0], spread=0.3)
        tensors |= {f"{layer}.{name}.weight": 1 + normal(size, spread=0.2) for name, size in norms.items()}
        if experts:
            tensors[f"{layer}.mlp.gate.weight"] = 2 * normal(experts, hidden)
    return config, {name: tensor.to(BF16) for name, tensor in tensors.items()}


def save(folder, config, tensors, format):
    """`format` is "bf16", one of FORMATS, or "twin of" one: BF16 that holds its real values."""
    name = format.removeprefix("twin of ")
    if name != "bf16":
        quantize, quantization = FORMATS[name]
        tensors = dict(tensors)
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            parts, values = quantize(tensors.pop(key).float())
            if name != format:
                parts = {"weight": values.to(BF16)}
            tensors |= {key.removesuffix("weight") + part: t.contiguous() for part, t in parts.items()}
        config = config if name != format else config | {"quantization_config": quantization}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


# Each format gives a layer's tensors, and the real values that they stand for.


def _scale(peaks, largest_code):
    return (peaks / largest_code).clamp(min=1e-4).to(BF16).float()


def _bytes(weight, scale, dtype):
    quotients = weight / scale
    codes = (quotients.round().clamp(-127, 127) if dtype == torch.int8 else quotients.clamp(-448, 448)).to(
        dtype
    )
    return codes, codes.float() * scale


def _by_channel(dtype):
    def quantize(weight):
        scale = _scale(weight.abs().amax(1, keepdim=True), 127 if dtype == torch.int8 else 448)
        codes, values = _bytes(weight, scale, dtype)
        return {"weight": codes, "weight_scale": scale.to(BF16)}, values

    return quantize


def _by_tensor(weight):
    scale = _scale(weight.abs().max(), 448)
    codes, values = _bytes(weight, scale, E4M3)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.125)}, values


def _by_block(weight):
    scale = _scale(weight.abs().unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).amax((1, 3)), 448)
    codes, values = _bytes(weight, scale.repeat_interleave(128, 0).repeat_interleave(128, 1), E4M3)
    return {"weight": codes, "weight_scale_inv": scale}, values


def _words(nibbles):
    """Packs along the last dimension."""
    return (nibbles.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def _integers(weight, group, is_symmetric=True):
    groups = weight.unflatten(1, (-1, group))
    scale = _scale(groups.abs().amax(2, keepdim=True), 7 if is_symmetric else 6)
    zero = torch.full_like(scale, 8) if is_symmetric else 7 + torch.arange(scale.numel()).view_as(scale) % 3
    codes = ((groups / scale).round() + zero).clamp(0, 15)
    return codes.flatten(1), scale[..., 0].to(BF16), zero[..., 0], ((codes - zero) * scale).flatten(1)


def _packed_integers(group):
    def quantize(weight):
        codes, scale, _, values = _integers(weight, group)
        shape = torch.tensor(weight.shape)
        return {"weight_packed": _words(codes), "weight_scale": scale, "weight_shape": shape}, values

    return quantize


def _gptq(weight):
    codes, scale, zero, values = _integers(weight, 128)
    return {"qweight": _words(codes).T, "scales": scale.T, "qzeros": _words(zero.T - 1)}, values


def _awq(weight):
    def words(rows):
        return _words(rows.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    codes, scale, zero, values = _integers(weight, 128, is_symmetric=False)
    return {"qweight": words(codes), "scales": scale.T, "qzeros": words(zero)}, values


def _floats(groups, scale):
    magnitudes = ((groups / scale).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (magnitudes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, (E2M1[magnitudes] * groups.sign() * scale).flatten(1)


def _nvfp4(is_modelopt):
    def quantize(weight):
        groups, factor = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
        scale = (groups.abs().amax(2, keepdim=True) / 6 / factor).clamp(max=448).to(E4M3)
        codes, values = _floats(groups, scale.float() * factor)
        if is_modelopt:
            parts = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(0.01)}
        else:
            parts = {"weight_packed": codes, "weight_global_scale": 1 / factor[None]}
            parts["input_global_scale"] = torch.tensor([100.0])
        return parts | {"weight_scale": scale[..., 0]}, values

    return quantize


def _mxfp4(weight):
    groups = weight.unflatten(1, (-1, 32))
    exponent = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil()
    codes, values = _floats(groups, 2**exponent)
    return {"weight_packed": codes, "weight_scale": (exponent[..., 0] + 127).to(torch.uint8)}, values


def _compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {"all": group},
    }


def _eight_bits(kind):
    number = {"num_bits": 8, "type": kind, "symmetric": True}
    inputs = number | {"strategy": "token", "dynamic": True}
    return _compressed(f"{kind}-quantized", number | {"strategy": "channel"}, inputs)


def _four_bits(kind, group, strategy="group"):
    return {"num_bits": 4, "type": kind, "symmetric": True, "strategy": strategy, "group_size": group}


_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
_NATIVE_FP8 = {"quant_method": "fp8", "ignored_layers": _ROUTERS}
_NVFP4 = _four_bits("float", 16, "tensor_group")
FORMATS = {
    "fp8": (_by_channel(E4M3), _eight_bits("float")),
    "fp8 by tensor": (_by_tensor, _NATIVE_FP8 | {"activation_scheme": "static"}),
    "fp8 by block": (
        _by_block,
        _NATIVE_FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "int8": (_by_channel(torch.int8), _eight_bits("int")),
    "int4": (_packed_integers(128), _compressed("pack-quantized", _four_bits("int", 128))),
    "int4 by 64": (_packed_integers(64), _compressed("pack-quantized", _four_bits("int", 64))),
    "int4 by 16": (_packed_integers(16), _compressed("pack-quantized", _four_bits("int", 16))),
    "gptq": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}),
    "awq": (
        _awq,
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    ),
    "nvfp4": (_nvfp4(False), _compressed("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"})),
    "modelopt nvfp4": (
        _nvfp4(True),
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "group_size": 16,
            "ignore": ["lm_head", "*.mlp.gate"],
        },
    ),
    "mxfp4": (_mxfp4, _compressed("mxfp4-pack-quantized", _four_bits("float", 32))),
}
