"""Chains of calls for the simulation, each checked against reference.py."""

from dataclasses import dataclass

import torch

from engine_plugin import reference
from engine_plugin.collectives.all_reduce import _codecs
from engine_plugin.collectives.all_reduce._dispatcher import ALL_REDUCE
from engine_plugin.collectives.all_reduce._operation import Inputs, Request, Scalars
from engine_plugin.collectives.all_reduce._selftest import NORM, NORM_SIGNATURE
from engine_plugin.collectives.all_reduce._spec import PrologueSpec, Signature
from tests.support.cases import BF16, assert_same_bits
from tests.support.simulation import Simulation

HIDDEN, EPS = 1024, 1e-5
FUSED = NORM_SIGNATURE._replace(hidden=HIDDEN)
MOE = Request("moe_finalize_norm", NORM.outputs)


def emulated_sum(parts, strategy):
    if strategy == "compressed":
        return _codecs.all_reduce(parts, "int8")
    # The emulator's switch adds from the last rank down.
    return reference.all_reduce(parts[::-1] if strategy == "switch_reduce" else parts)


@dataclass(frozen=True)
class Step:
    """Two calls, A to B and B back to A. So each reads what the last wrote, and overwrites what it read."""

    operation: str
    tokens: int
    strategies: tuple
    mode: str = "eager"  # or "staged" or "registered": captured at its first use, and replayed
    late_rank: int | None = None


class Program:
    """Runs steps on the simulation and on reference.py."""

    def __init__(self, simulation, seed):
        self.simulation, self.world = simulation, len(simulation.launchers)
        self.generator = torch.Generator().manual_seed(seed)
        self.weight = self.draw(HIDDEN)
        self.tensors, self.expected, self.graphs = {}, {}, {}

    def draw(self, *shape):
        return torch.randn(shape, generator=self.generator).to(BF16)

    def add(self, step):
        if step.tokens not in self.tensors:
            # For each rank: A, B and a residual, which keeps the ranks' values apart.
            values = self.draw(self.world, 3, step.tokens, HIDDEN)
            index = torch.arange(step.tokens, dtype=torch.int32).flip(0)[:, None].contiguous()
            self.tensors[step.tokens], self.expected[step.tokens] = (values, index), values.clone()
        if step.late_rank is not None:
            self.simulation.delay(step.late_rank % self.world, 200e-6)
        if step.mode == "eager":
            self.launch(step)
        else:
            if step not in self.graphs:
                self.load()
                with self.simulation.capture(step.mode == "registered") as self.graphs[step]:
                    self.launch(step)
            for launch in self.graphs[step]:
                launch()
        self.predict(step)

    def load(self):
        for dispatcher in self.simulation.dispatchers:
            dispatcher.load(Signature(BF16), FUSED, FUSED._replace(prologue=PrologueSpec("moe_finalize", 1)))

    def launch(self, step):
        values, index = self.tensors[step.tokens]
        for dispatcher, own in zip(self.simulation.dispatchers, values, strict=True):
            for prologue, strategy in enumerate(step.strategies):
                x, target, residual = own[prologue], own[1 - prologue], own[2]
                if step.operation == "plain":
                    dispatcher.run(ALL_REDUCE, Inputs(x), Scalars(), {"sum": target}, strategy)
                    continue
                request, choices = (MOE, index) if step.operation == "moe" else (NORM, None)
                inputs = Inputs(x, choices, residual=residual, weight=self.weight)
                dispatcher.run(
                    request, inputs, Scalars(eps=EPS), {"norm": target, "residual": residual}, strategy
                )

    def predict(self, step):
        values, index = self.expected[step.tokens], self.tensors[step.tokens][1]
        for prologue, strategy in enumerate(step.strategies):
            parts = list(values[:, prologue])
            if step.operation == "moe":
                parts = [reference.moe_finalize(part, index, None) for part in parts]
            total = emulated_sum(parts, strategy)
            for own in values:
                if step.operation == "plain":
                    own[1 - prologue] = total
                else:
                    result = reference.sink(total, own[2], self.weight, EPS)
                    own[1 - prologue], own[2] = result.norm, result.residual

    def check(self, seed):
        assert self.simulation.run(seed) == [None] * self.world
        for tokens, (values, _) in self.tensors.items():
            assert_same_bits(values, self.expected[tokens], f"{tokens} tokens")


def run_program(world, epoch, steps, seed, **options):
    with Simulation(world, epoch=epoch, **options) as simulation:
        program = Program(simulation, seed)
        for step in steps:
            program.add(step)
        program.check(seed)
