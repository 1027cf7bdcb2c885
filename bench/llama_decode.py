"""Times a decode step of a Llama of 8B width, with random weights, before and after `convert`."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import matmux.torch

CONTEXT = 512
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}

Step = Callable[[], Tensor]


def random_llama(layers: int, device: str, **sizes: int) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **(sizes or LLAMA_8B)))
    return model.to(torch.bfloat16).eval()


class FullCache:
    """Keys and values for a whole context. Each step writes the last place, so that all steps are alike."""

    def __init__(self, model: Any, batch: int) -> None:
        config = model.config
        shape = (2, batch, config.num_key_value_heads, CONTEXT, config.head_dim)
        self.layers = [
            tuple(torch.randn(shape, dtype=torch.bfloat16, device=model.device)) for _ in model.model.layers
        ]

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


def decode_step(model: Any, batch: int) -> Step:
    """The logits of one more token for each sequence. Every model gets the same tokens and the same past."""
    torch.manual_seed(1)
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device=model.device)
    arguments = {
        "past_key_values": FullCache(model, batch),
        "position_ids": torch.full_like(tokens, CONTEXT - 1),
        "attention_mask": torch.ones(batch, 1, 1, CONTEXT, dtype=torch.bool, device=model.device),
    }
    return lambda: model(tokens, **arguments).logits


def graphed(step: Step) -> Step:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay(_inputs: object = step) -> Tensor:
        graph.replay()
        return logits

    return replay


def microseconds(step: Step) -> float:
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 20 * 1e6)
    return statistics.median(times)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()

    original = random_llama(arguments.layers, "cuda")
    models = {
        "original": original,
        "convert": matmux.torch.convert(copy.deepcopy(original)),
        "convert, FP8": matmux.torch.convert(copy.deepcopy(original), fp8=True),
    }
    print(f"{torch.cuda.get_device_name()}, {arguments.layers} layers, batch {arguments.batch}; us a step")
    print(f"{'':14}{'eager':>10}{'graphed':>10}{'compiled and graphed':>22}")
    for name, model in models.items():
        step = decode_step(model, arguments.batch)
        eager, replayed = microseconds(step), microseconds(graphed(step))
        compiled = microseconds(graphed(torch.compile(step, fullgraph=True)))
        print(f"{name:14}{eager:10.0f}{replayed:10.0f}{compiled:22.0f}", flush=True)


if __name__ == "__main__":
    main()
