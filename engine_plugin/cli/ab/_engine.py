"""What `tpfuse ab` needs from an inference engine, and the process that measures one arm."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import Field, InstanceOf, PositiveInt

from engine_plugin.cli.ab._distance import Answer, Logprobs
from engine_plugin.cli.ab._prompts import PromptFile, digest, encode
from engine_plugin.common._files import Options

Arm = Literal["nccl", "stock", "tpfuse"]
Prompt = tuple[str, list[int]]  # where it came from, and its tokens

LEAST_LOGPROB = -9999.0  # JSON has no infinity
FLASHINFER_FUSED = "FlashInfer fused"  # among an engine's backends


class Experiment(Options):
    model: str
    tp: PositiveInt = Field(ge=2)
    engine_arguments: list[str]
    arms: list[Arm] = Field(min_length=1)
    batch_sizes: list[PositiveInt] = Field(min_length=1)
    input_tokens: PositiveInt
    output_tokens: int = Field(ge=2)
    repeats: PositiveInt
    side_by_side: bool
    prompts: InstanceOf[PromptFile] | None = None  # without them, random tokens

    def summary(self) -> dict[str, Any]:
        return {**self.model_dump(exclude={"prompts"}), "prompts": self.prompts and self.prompts.summary()}

    def compared_batches(self) -> Iterator[int]:
        """The sizes of the untimed runs, which use every batch size and every prompt of the user's."""
        left = max(sum(self.batch_sizes), len(self.prompts.prompts) if self.prompts else 0)
        for size in itertools.cycle(self.batch_sizes):
            yield min(size, left)
            if (left := left - size) <= 0:
                return


class Request(NamedTuple):
    tokens: list[int]
    seconds: list[float]  # When each token arrived, counted from the batch's submission.


class Engine(Protocol):
    """A running engine. Its module must import without the engine installed."""

    vocabulary_size: int
    longest_sequence: int
    tokenizer: Any  # None if the engine was started without one

    def __init__(self, experiment: Experiment, arm: Arm) -> None: ...

    @staticmethod
    def check(experiment: Experiment) -> None:
        """Raise `ValueError` for what would fail later, without importing the engine."""

    @staticmethod
    def environment(arm: Arm) -> dict[str, str]:
        """The variables that the arm's process needs before it imports the engine."""

    def generate(self, prompts: Sequence[list[int]], output_tokens: int) -> list[Request]:
        """Continue all the prompts at once, greedily, by exactly `output_tokens`."""

    def logprobs(
        self, prompts: Sequence[list[int]], output_tokens: int
    ) -> list[tuple[list[int], list[Logprobs]]]:
        """The same untimed: each prompt's tokens, and the `TOP_TOKENS` likeliest at each position."""

    def clear_prefix_cache(self) -> None: ...

    def describe(self) -> dict[str, Any]:
        """Has the keys engine, device, shared_gpu, kv_cache_tokens, backends, flashinfer and tpfuse."""

    def close(self) -> None: ...


def require_gpu() -> None:
    import torch

    if not torch.cuda.device_count():
        raise ValueError(
            "no CUDA GPU is visible to torch; `tpfuse bench --emulate` checks the kernels without one"
        )


def measure_arm(engine_type: type[Engine], experiment: Experiment, arm: Arm, parent: Connection) -> None:
    measure_engine(engine_type(experiment, arm), experiment, parent, with_logprobs=True)


def measure_engine(
    engine: Engine, experiment: Experiment, parent: Connection, with_logprobs: bool = False
) -> None:
    """Send ("run", "answers" or "facts", value) pairs. After facts, wait for the parent.

    If the engine cannot take one of the user's prompts, the only pair is ("refused", the reason).
    """
    try:
        source = _PromptSource(engine, experiment)
    except ValueError as error:
        parent.send(("refused", str(error)))
        return
    parent.send(("facts", engine.describe()))
    parent.recv()
    for batch in experiment.batch_sizes:
        for repeat in range(-1, experiment.repeats):  # The first is a warm-up.
            prompts = source.take(batch, f"{batch} {repeat}")
            requests = engine.generate([tokens for _, tokens in prompts], experiment.output_tokens)
            if any(len(request.tokens) != experiment.output_tokens for request in requests):
                raise ValueError(
                    f"the engine stopped short of {experiment.output_tokens} output tokens; "
                    "the model's length must hold a prompt and --output-tokens together"
                )
            if repeat >= 0:
                parent.send(("run", requests))
    source.rewind()
    for index, batch in enumerate(experiment.compared_batches() if with_logprobs else ()):
        prompts = source.take(batch, f"compared {index}")
        results = engine.logprobs([tokens for _, tokens in prompts], experiment.output_tokens)
        parent.send(
            ("answers", [_answer(each, *result) for each, result in zip(prompts, results, strict=True)])
        )
    parent.send(("facts", engine.describe()))  # Some backends turn themselves off at their first call.
    parent.recv()
    engine.close()


class _PromptSource:
    """Every arm gets the same prompts, and no run finds an earlier run's in a prefix cache."""

    def __init__(self, engine: Engine, experiment: Experiment) -> None:
        self._engine, self._experiment = engine, experiment
        self._own = list(self._encoded(experiment.prompts)) if experiment.prompts else []
        self.rewind()

    def rewind(self) -> None:
        self._taken = 0

    def take(self, count: int, seed: str) -> list[Prompt]:
        indices = range(self._taken, self._taken + count)
        self._taken += count
        if self._own:
            self._engine.clear_prefix_cache()
            return [self._own[index % len(self._own)] for index in indices]
        draw, vocabulary = random.Random(seed), range(self._engine.vocabulary_size)
        return [
            (f"random prompt {index + 1}", draw.choices(vocabulary, k=self._experiment.input_tokens))
            for index in indices
        ]

    def _encoded(self, file: PromptFile) -> Iterator[Prompt]:
        engine, output_tokens = self._engine, self._experiment.output_tokens
        for where, content in file.prompts.items():
            try:
                if not (tokens := encode(content, engine.tokenizer)):
                    raise ValueError("it has no tokens")
                if unknown := [token for token in tokens if not 0 <= token < engine.vocabulary_size]:
                    raise ValueError(
                        f"the model's {engine.vocabulary_size} tokens do not include {unknown[0]}"
                    )
                if len(tokens) + output_tokens > engine.longest_sequence:
                    raise ValueError(
                        f"its {len(tokens)} tokens and --output-tokens {output_tokens} are more than "
                        f"the engine's limit of {engine.longest_sequence}"
                    )
            except ValueError as error:
                raise ValueError(f"{file.name}: {where}: {error}") from None
            yield where, tokens


def _answer(prompt: Prompt, tokens: list[int], logprobs: list[Logprobs]) -> Answer:
    where, prompt_tokens = prompt
    if any(math.isnan(value) for top in logprobs for value in top.values()):
        raise ValueError(f"a log-probability for {where} is NaN")
    rounded = [
        {token: round(max(value, LEAST_LOGPROB), 6) for token, value in top.items()} for top in logprobs
    ]
    return Answer(prompt=where, digest=digest(prompt_tokens), tokens=tokens, logprobs=rounded)
