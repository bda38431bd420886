"""Allreduce, with its MoE prologues and its norm and quantisation epilogues."""
