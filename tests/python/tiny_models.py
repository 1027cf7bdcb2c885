"""Tiny random models of transformers' architectures."""

import torch
import transformers

VOCABULARY = 128

# Each config takes those of these that it has.
_SIZES = {
    64: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim hidden_size_per_layer_input",
    128: "intermediate_size ffn_dim d_ff n_inner hidden_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim "
    "vocab_size max_position_embeddings n_positions",
    32: "head_dim d_kv moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "kv_lora_rank q_lora_rank v_head_dim intermediate_size_mlp",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok moe_topk zero_expert_num",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id",
}


def tiny(model_type, dtype=torch.float32, **overrides):
    config_class = transformers.CONFIG_MAPPING[model_type]
    known = config_class().to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if name in known}
    config = config_class(**sizes | overrides)
    torch.manual_seed(0)
    return auto_class(config).from_config(config, dtype=dtype).eval()


def auto_class(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM


def logits_of(model, device="cpu"):
    tokens = torch.randint(3, VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(1)).to(device)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=tokens, **more).logits


def error(got, expected):
    return ((got.float() - expected.float()).norm() / expected.float().norm()).item()


def assert_same_state(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert got[name].dtype == tensor.dtype, name
        assert torch.equal(got[name].float(), tensor.float()), name
