"""`tpfuse ab`: compares an engine with and without tpfuse."""
