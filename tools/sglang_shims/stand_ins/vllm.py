"""Hides vLLM. On a CPU, SGLang would call its compiled operators, which its CUDA wheel does not have."""

raise ModuleNotFoundError("vLLM is hidden from SGLang by tools/sglang_shims", name="vllm")
