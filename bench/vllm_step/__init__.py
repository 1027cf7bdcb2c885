"""A whole step of vLLM, stock and with the plug-in. Run it as `python -m bench.vllm_step`."""
