"""Times matmux beside cuBLASLt, PyTorch, DeepGEMM and the read limit, in one run."""
