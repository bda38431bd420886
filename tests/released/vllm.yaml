# vllm serve MODEL --config configs/vllm.yaml
tensor-parallel-size: 8
additional-config:
  tpfuse:
    timeout_s: 30 # a worker stops if a peer is this late
    on_incompatible: stock # after an upgrade of vLLM, serve without tpfuse rather than not at all
