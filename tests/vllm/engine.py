"""Starts a vLLM engine for each job in a JSON file, one after another, and saves what each computes."""

import gc
import json
import os
import re
import sys
import time
import traceback
from pathlib import Path
from unittest.mock import Mock

import torch
from vllm import LLM, ModelRegistry, SamplingParams, envs
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.platforms import current_platform

NEW_TOKENS = 8


def mock_missing_kernels():
    """vLLM will not build a layer for which it has no kernel, and on a CPU it lacks most of a GPU's."""

    def or_else(choose, stand_in):
        def choose_or_mock(*arguments, **keywords):
            try:
                return choose(*arguments, **keywords)
            except (ValueError, NotImplementedError):
                return stand_in

        return choose_or_mock

    batch_invariant.init_batch_invariance = Mock()  # It would send PyTorch's own operators to Triton.
    get_quantization_config("fp8")  # This imports every format's module.
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.model_executor.")]:
        for name, value in list(vars(module).items()):
            if re.fullmatch(r"init_\w+_linear_kernel", name):
                setattr(module, name, or_else(value, Mock()))
            elif re.fullmatch(r"select_\w+_moe_backend", name):
                setattr(module, name, or_else(value, (Mock(), Mock())))


def generate(llm, prompts):
    """For each prompt: its tokens' log-probabilities, and then the greedy tokens with theirs."""
    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, prompt_logprobs=0, detokenize=False
    )
    results = []
    for request in llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False):
        read = zip(request.prompt_token_ids[1:], request.prompt_logprobs[1:], strict=True)
        written = zip(request.outputs[0].token_ids, request.outputs[0].logprobs, strict=True)
        results.append(
            {
                "prompt": [found[token].logprob for token, found in read],
                "new": [(token, found[token].logprob) for token, found in written],
            }
        )
    return results


def compiled_kernels():
    return sum(path.is_file() for path in Path(os.environ["MATMUX_CACHE_DIR"]).rglob("*"))


def run(job):
    on_gpu = not current_platform.is_cpu()
    options = {
        "skip_tokenizer_init": True,
        "max_model_len": 320,
        "max_num_batched_tokens": 320,
        "max_num_seqs": 8,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 1 << 27,
        "kernel_config": {"enable_jit_warmup": False},  # It compiles kernels for every way of sampling.
    }
    if on_gpu:
        options |= {"gpu_memory_utilization": 0.01, "attention_backend": "TRITON_ATTN"}
        options["compilation_config"] = {"cudagraph_capture_sizes": [1, 4]}
    options |= {"enforce_eager": not on_gpu} | job.get("options", {})
    # Even an eager engine would compile parts of its sampler, which takes longer than all else.
    torch.compiler.set_stance("force_eager" if options["enforce_eager"] else "default")
    llm = LLM(job["model"], **options)
    try:
        kernels_at_start = compiled_kernels()
        result = {"batch": generate(llm, job["prompts"])}
        result["alone"] = [generate(llm, [ids])[0] for ids in job.get("alone", [])]
        result["kernels"] = [kernels_at_start, compiled_kernels()]
        if "reload" in job:
            llm.collective_rpc("reload_weights", kwargs={"weights_path": job["reload"]})
            result["reloaded"] = generate(llm, job["prompts"])
        return result
    finally:
        llm.llm_engine.engine_core.shutdown()


def main(jobs_file):
    if current_platform.is_cpu():
        envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"  # Otherwise each rank of each job imports vLLM anew.
        if os.environ["MATMUX_VLLM"] == "1":
            mock_missing_kernels()
    for model in (LlamaForCausalLM, Qwen3MoeForCausalLM):  # Otherwise vLLM starts a process to inspect each.
        ModelRegistry.register_model(model.__name__, model)
    for job in json.loads(Path(jobs_file).read_text()):
        print(f"\nJOB {job['name']}", flush=True)
        os.environ["MATMUX_WEIGHTS"] = job.get("weights", "")
        gc.freeze()  # vLLM collects garbage many times as it starts.
        began = time.monotonic()
        try:
            result = run(job)
        except Exception:
            result = {"error": traceback.format_exc()}
        print(f"It took {time.monotonic() - began:.1f} s.")
        Path(job["result"]).write_text(json.dumps(result))
        cleanup_dist_env_and_memory()


if __name__ == "__main__":
    main(sys.argv[1])
