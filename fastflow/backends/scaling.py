"""Brings a program's weights into float16's range, for the GPU backends."""

from dataclasses import replace

import torch
from torch import Tensor

from fastflow.head.program import UnetProgram


def rescale(program: UnetProgram) -> tuple[UnetProgram, Tensor]:
    """The same program with each unit's weights divided by their largest, and the output's scale.

    The hidden units' factors move into `scale`. The output layer has no such place, so the caller
    computes net = out_scale·(h·out_weightᵀ) + out_bias.
    """
    p = program
    matrices = [p.state_weight, *p.hidden_weights, p.out_weight]
    tops = [matrix.abs().amax(dim=1, keepdim=True) for matrix in matrices]
    tops[0] = torch.maximum(tops[0], p.prior_weight.abs().amax(dim=1, keepdim=True))
    tops = [top.clamp(min=1e-20) for top in tops]
    state, *hidden, out = (matrix / top for matrix, top in zip(matrices, tops, strict=True))
    scaled = replace(
        p,
        state_weight=state,
        prior_weight=p.prior_weight / tops[0],
        hidden_weights=tuple(hidden),
        out_weight=out,
        scale=p.scale * torch.cat(tops[:-1]).T,
    )
    return scaled, tops[-1][:, 0]
