"""`tpfuse bench`: times and checks the collectives."""
