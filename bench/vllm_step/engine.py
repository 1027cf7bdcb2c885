"""One vLLM engine in a process of its own. It starts beside the others, and measures when it is told to."""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeDecoderLayer, Qwen3MoeForCausalLM

from bench.vllm_step.models import CONFIGS, Side

PROMPT_TOKENS, FEW_STEPS, MANY_STEPS = 16, 8, 72
_SPREAD = 0.01  # Of the weights. The embedding's is 1, so each token keeps a routing of its own.
_SPREAD_OF_CODES = {torch.float8_e4m3fn: 100.0, torch.int32: 4.6}


class Engine:
    def __init__(self, side: Side, options: Namespace) -> None:
        self.options = options
        config: dict[str, Any] = CONFIGS[side.config] | {"dtype": "bfloat16", "max_position_embeddings": 8192}
        config |= json.loads(options.config)
        self.vocabulary = config["vocab_size"]
        bytes_a_token = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
        cached_tokens = max(options.batches) * 128 + options.prefill
        for model in (
            LlamaForCausalLM,
            Qwen3MoeForCausalLM,
        ):  # Otherwise vLLM starts a process to inspect it.
            ModelRegistry.register_model(model.__name__, model)
        _fill_dummy_weights_realistically()
        if options.distinct_layers:
            _repeat_layers(options.distinct_layers)
        self.graphs = _record_replays()

        self.folder = tempfile.TemporaryDirectory()
        Path(self.folder.name, "config.json").write_text(json.dumps(config))
        self.llm = LLM(
            self.folder.name,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=max(options.prefill, PROMPT_TOKENS + MANY_STEPS) + 1,
            max_num_seqs=max(options.batches),
            max_num_batched_tokens=max(options.prefill, PROMPT_TOKENS * max(options.batches)),
            kv_cache_memory_bytes=cached_tokens * bytes_a_token,
            gpu_memory_utilization=0.02,  # vLLM only checks that so much is free.
            enable_prefix_caching=False,
            attention_backend=options.attention,
            distributed_executor_backend="uni",
            disable_log_stats=True,
            kernel_config={"enable_jit_warmup": False},  # The runs below warm up only what is timed.
            compilation_config={
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": options.batches,
            },
        )
        if self.llm.apply_model(_uses_matmux) != [side.uses_matmux]:
            raise RuntimeError("vLLM did not find the plug-in; install matmux, and unset VLLM_PLUGINS")
        for batch in options.batches:
            self._seconds(batch, PROMPT_TOKENS, 4)
        self._seconds(1, options.prefill, 1)

    def time(self) -> dict[str, Any]:
        """Milliseconds. A step is the whole engine's, and `graph` is the part that its CUDA graph takes."""
        results: dict[str, Any] = {"step": {}, "graph": {}}
        for batch in self.options.batches:
            few, many = (
                min(self._seconds(batch, PROMPT_TOKENS, steps) for _ in range(self.options.repeats))
                for steps in (FEW_STEPS, MANY_STEPS)
            )
            results["step"][batch] = 1e3 * (many - few) / (MANY_STEPS - FEW_STEPS)
            if self.graphs:
                results["graph"][batch] = _replay_milliseconds(self.graphs[-1])
        results["prefill"] = 1e3 * statistics.median(
            self._seconds(1, self.options.prefill, 1) for _ in range(5)
        )
        return results

    def profile(self) -> dict[str, Any]:
        """For a step, each kernel's launches and microseconds. An overlap counts for the earlier kernel."""
        runs = {f"batch {batch}": (batch, 1, FEW_STEPS) for batch in self.options.batches}
        runs["prefill"] = (1, self.options.prefill, 1)
        return {name: self._kernels(*run) for name, run in runs.items()}

    def _kernels(self, batch: int, prompt_tokens: int, steps: int) -> list[tuple[str, float, float]]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self._seconds(batch, prompt_tokens, steps)
        on_gpu = [event for event in profiler.events() or [] if event.device_type.name == "CUDA"]
        spent, busy_until = defaultdict(list), 0.0
        for event in sorted(on_gpu, key=lambda event: event.time_range.start):
            span = event.time_range
            spent[event.name[:100]].append(max(0, span.end - max(span.start, busy_until)))
            busy_until = max(busy_until, span.end)
        rows = [(name, len(times) / steps, sum(times) / steps) for name, times in spent.items()]
        return sorted(rows, key=lambda row: -row[2])

    def _seconds(self, batch: int, prompt_tokens: int, steps: int) -> float:
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.vocabulary, (batch, prompt_tokens), generator=generator, device="cpu")
        prompts = [{"prompt_token_ids": ids} for ids in tokens.tolist()]
        sampling = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
        began = time.perf_counter()
        self.llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - began


def _uses_matmux(model: torch.nn.Module) -> bool:
    return any("Matmux" in type(getattr(layer, "quant_method", None)).__name__ for layer in model.modules())


def _fill_dummy_weights_realistically() -> None:
    """vLLM leaves integer codes unset, and then every token would choose the same experts."""
    stock = DummyModelLoader.load_weights

    def load_weights(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
        stock(loader, model, model_config)
        torch.manual_seed(0)
        parameters = {name: parameter.data for name, parameter in model.named_parameters()}
        for name, tensor in parameters.items():
            if name.endswith("weight_scale"):
                stem = name.removesuffix("_scale")
                codes = parameters[stem if stem in parameters else f"{stem}_packed"]
                tensor.fill_(_SPREAD / _SPREAD_OF_CODES[codes.dtype])
            elif name.endswith("weight_packed"):
                tensor.view(torch.uint8).random_(256)
            elif name.endswith("weight") and tensor.dtype == torch.float8_e4m3fn:
                wide = torch.empty_like(tensor, dtype=torch.bfloat16).normal_(
                    0, _SPREAD_OF_CODES[tensor.dtype]
                )
                tensor.copy_(wide.clamp_(-448, 448))
            elif name.endswith("weight") and tensor.dim() > 1:
                tensor.normal_(0, 1 if "embed_tokens" in name else _SPREAD)
            elif name.endswith("norm.weight"):
                tensor.fill_(1)

    DummyModelLoader.load_weights = load_weights


def _repeat_layers(count: int) -> None:
    """Every later layer uses the projections of one of the first `count`. It keeps its own KV cache."""
    built: list[Any] = []

    def extend(kind: Any) -> None:
        stock = kind.__init__

        def build(layer: Any, vllm_config: Any, prefix: str = "", **options: Any) -> None:
            stock(layer, vllm_config=vllm_config, prefix=prefix, **options)
            built.append(layer)
            twin = built[(len(built) - 1) % count]
            if hasattr(layer.mlp, "experts"):  # vLLM also finds experts by their name.
                by_name = vllm_config.compilation_config.static_forward_context
                by_name[layer.mlp.experts.layer_name] = twin.mlp.experts
            if twin is not layer:  # Parameters refer to their layers, so these would wait for a collection.
                for replaced in (layer.self_attn.qkv_proj, layer.self_attn.o_proj, layer.mlp):
                    for parameter in replaced.parameters():
                        parameter.data = parameter.data.new_empty(0)
            layer.self_attn.qkv_proj, layer.self_attn.o_proj = twin.self_attn.qkv_proj, twin.self_attn.o_proj
            layer.mlp = twin.mlp

        kind.__init__ = build

    extend(LlamaDecoderLayer)
    extend(Qwen3MoeDecoderLayer)


def _record_replays() -> list[torch.cuda.CUDAGraph]:
    """A list that holds the graph which ran last."""
    last: list[torch.cuda.CUDAGraph] = []
    stock = torch.cuda.CUDAGraph.replay

    def replay(self: torch.cuda.CUDAGraph) -> None:
        last[:] = [self]
        stock(self)

    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign]
    return last


def _replay_milliseconds(graph: torch.cuda.CUDAGraph, count: int = 16) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        graph.replay()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - began) / count
