"""Print each codec's error on seeded normal values: `python -m benchmarks.codec_error`.

It runs the definition that the kernels match bit for bit, so it needs no GPU.
"""

import torch

from engine_plugin import reference
from engine_plugin.collectives.all_reduce import _codecs

if __name__ == "__main__":
    print("| Codec | 2 ranks | 8 ranks |\n|---|---|---|")
    values = torch.randn(8, 128, 8192, generator=torch.Generator().manual_seed(0))
    for codec in ("none", *_codecs.CODECS):
        errors = []
        needs_fp32 = codec != "none" and not _codecs.saves_bytes(codec, torch.bfloat16)
        parts = list(values if needs_fp32 else values.bfloat16())
        for some in (parts[:2], parts):
            true = torch.stack(some).double().sum(0)
            total = reference.all_reduce(some) if codec == "none" else _codecs.all_reduce(some, codec)
            errors.append(f"{(total - true).norm() / true.norm():.2%}")
        print(f"| {codec} | {' | '.join(errors)} |")
