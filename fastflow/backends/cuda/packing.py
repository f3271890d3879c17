"""Lays a program's arrays out as csrc/cuda reads them, so that each piece is one plain copy."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastflow.backends.cuda.job import GATES, SLAB, TILE_ROWS
from fastflow.backends.scaling import rescale
from fastflow.head.program import FRESH, Program, UnetProgram

CHUNK = 64


def pack(program: Program, padded: int) -> dict[str, Tensor]:
    """The arrays that `Job` points to, by the names of its fields."""
    steps = program.table[:, :FRESH].float().contiguous()
    if not isinstance(program, UnetProgram):
        unused = torch.zeros_like(program.inverse_temperature)
        return {"columns": _columns(program, unused, unused), "steps": steps}
    p, out_scale = rescale(program)
    spare = padded - p.space.width
    w1, w2, w3, w4 = p.hidden_weights
    first = torch.stack([p.state_weight, p.prior_weight], dim=2).flatten(1)
    trunk = [
        _tiles(w1, 256, CHUNK),
        _tiles(w2, 128, 128),
        _tiles(w3, CHUNK, 128),
        _tiles(w4, CHUNK, 256),
    ]
    return {
        "gate_weight": _fragments(_by_thread(p.gate_weight)),
        "gate_bias": _by_thread(p.gate_bias).flatten().float(),
        "columns": _columns(p, out_scale, p.out_bias),
        "first": _tiles(pad(first, (0, 2 * spare)), CHUNK, 2 * padded),
        "trunk": torch.cat(trunk),
        "last": _tiles(pad(p.out_weight, (0, 0, 0, spare)), padded, CHUNK),
        "table": _evaluations(p),
        "steps": steps,
    }


def _tiles(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """One tile after another, each as [columns / 8][rows][8]."""
    split = matrix.half().reshape(len(matrix) // rows, rows, -1, columns // 8, 8)
    return split.permute(0, 2, 3, 1, 4).flatten()


def _by_thread(gates: Tensor) -> Tensor:
    """Reorders each 32 rows so that the four pairs which one thread holds are adjacent."""
    return gates.reshape(GATES // 32, 4, 4, 2, -1).transpose(1, 2).reshape(GATES, -1)


def _fragments(matrix: Tensor) -> Tensor:
    """As wgmma's left operand in registers: [tile][step][thread][4 pairs]."""
    matrix = pad(matrix.half(), (0, -matrix.shape[1] % SLAB))
    # Rows are (tile, warp, half, quad), and columns (step, half, lane of the quad, pair).
    split = matrix.reshape(len(matrix) // TILE_ROWS, 4, 2, 8, -1, 2, 4, 2)
    return split.permute(0, 4, 1, 3, 6, 5, 2, 7).flatten()


def _columns(p: Program, out_scale: Tensor, out_bias: Tensor) -> Tensor:
    space = p.space
    sizes = out_scale.new_tensor(space.sizes)
    ends = out_scale.new_tensor(list(accumulate(space.sizes)))
    spread, uniform = space.spread(torch.ones_like(out_scale)), space.per_column(1 / sizes)
    fields = [out_scale, out_bias, spread, uniform, p.inverse_temperature, space.per_column(ends)]
    return torch.stack(fields, dim=1).float()


def _evaluations(p: UnetProgram) -> Tensor:
    """Those that run the UNet."""
    affine = torch.cat([t.unflatten(1, (-1, 2)) for t in (p.scale, p.shift)], dim=2)
    fresh = p.table[:, FRESH].nonzero()[:, 0]
    held = torch.stack([fresh + 1, pad(fresh[1:], (0, 1), value=len(p.table))], dim=1)
    return torch.cat([affine.flatten(1)[fresh], p.table[fresh, :FRESH], held], dim=1).float()
