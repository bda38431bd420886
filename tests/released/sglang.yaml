# TPFUSE=configs/sglang.yaml sglang serve --model-path MODEL --tp 8
timeout_s: 30 # a scheduler stops if a peer is this late
on_incompatible: stock # after an upgrade of SGLang, serve without tpfuse rather than not at all
