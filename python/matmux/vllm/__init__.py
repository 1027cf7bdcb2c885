"""The plug-in for vLLM, which calls `register` in each of its processes. See docs/engines.md."""

import os
from importlib import import_module

SUPPORTED_VERSIONS = ("0.32", "0.36")


def is_asked_for() -> bool:
    value = os.environ.get("MATMUX_VLLM", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"MATMUX_VLLM must be 1 or 0, but it is {value!r}")
    return value == "1"


def register() -> None:
    """Does nothing unless MATMUX_VLLM=1."""
    if not is_asked_for():
        return
    version = import_module("vllm").__version__
    if ".".join(version.split(".")[:2]) not in SUPPORTED_VERSIONS:
        raise RuntimeError(
            f"matmux works with vLLM {' and '.join(SUPPORTED_VERSIONS)}, but this is {version}; install one "
            "of those, or unset MATMUX_VLLM"
        )
    import_module("matmux.vllm.loader").register_loaders()
