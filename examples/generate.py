"""Generates text with a pretrained model that runs on matmux. Needs transformers and accelerate."""

import argparse

import torch
from transformers import AutoTokenizer, TextStreamer

import matmux.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--fp8", action="store_true", help="quantise the weights and the activations")
    parser.add_argument("--weights", choices=["int4", "mxfp4", "nvfp4", "lossless"], help="pack the weights")
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = matmux.torch.from_pretrained(
        arguments.model, device_map=device, fp8=arguments.fp8, weights=arguments.weights
    )

    text = arguments.prompt
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
    model.generate(
        **tokenizer(text, return_tensors="pt", add_special_tokens=not tokenizer.chat_template).to(device),
        max_new_tokens=arguments.tokens,
        do_sample=False,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )


if __name__ == "__main__":
    main()
