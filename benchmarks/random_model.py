"""Save a Llama with seeded random weights and no tokenizer, for `tpfuse ab` where no model can be fetched."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import save_file
from transformers import LlamaConfig

HEAD_SIZE = 128


def main(
    folder: Path,
    hidden: Annotated[int, typer.Option(min=2 * HEAD_SIZE, help="A multiple of 256.")] = 4096,
    layers: Annotated[int, typer.Option(min=1)] = 4,
    vocabulary: Annotated[int, typer.Option(min=16)] = 4096,
) -> None:
    """The layers have the proportions of Llama 3 8B."""
    if hidden % (2 * HEAD_SIZE):
        raise typer.BadParameter(f"must be a multiple of {2 * HEAD_SIZE}", param_hint="--hidden")
    heads, inner = hidden // HEAD_SIZE, hidden * 7 // 2
    kv_heads = heads // 4 if heads % 8 == 0 else heads
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        hidden_size=hidden,
        intermediate_size=inner,
        max_position_embeddings=2048,
        num_attention_heads=heads,
        num_hidden_layers=layers,
        num_key_value_heads=kv_heads,
        rms_norm_eps=1e-5,
        tie_word_embeddings=False,
        vocab_size=vocabulary,
    ).save_pretrained(folder)
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv_heads * HEAD_SIZE, hidden),
        "self_attn.v_proj": (kv_heads * HEAD_SIZE, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {
        "model.embed_tokens": (vocabulary, hidden),
        **{f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()},
        "model.norm": (hidden,),
        "lm_head": (vocabulary, hidden),
    }
    torch.manual_seed(0)
    # Drawing is slow, so weights of one shape are rotations of one draw.
    drawn = {shape: random_weight(shape) for shape in dict.fromkeys(shapes.values())}
    weights = {
        f"{name}.weight": drawn[shape].roll(7919 * i) for i, (name, shape) in enumerate(shapes.items())
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def random_weight(shape: tuple[int, ...]) -> torch.Tensor:
    """A norm's weight lies around 1, and a matrix keeps its input's variance."""
    if len(shape) == 1:
        return torch.empty(shape).uniform_(0.8, 1.2).bfloat16()
    bound = (3 / shape[1]) ** 0.5
    return torch.empty(shape).uniform_(-bound, bound).bfloat16()


if __name__ == "__main__":
    typer.run(main)
