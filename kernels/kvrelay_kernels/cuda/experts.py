"""Routes rows to their experts, and sums the experts' outputs."""

import triton.language as tl
from triton import cdiv, next_power_of_2

from kvrelay_kernels import ops
from kvrelay_kernels.cuda.by_row import over_a_row
from kvrelay_kernels.cuda.language import (
    Block,
    Pointer,
    activate,
    count_rows,
    kernel,
    softplus,
    token_of,
)
from kvrelay_kernels.cuda.launch import Step, launch

SORT_LANES = tl.constexpr(1024)


def run_route(op: ops.Route, step: Step) -> None:
    routes = op.routes
    launch(
        *(_pick, (step.rows,), step.batch.counts, op.scores, op.bias, op.expert_scales),
        *(
            op.table,
            step.batch.tokens,
            step.sampled,
            routes.chosen,
            routes.weights,
            float(op.scale),
            float(op.epsilon),
        ),
        EXPERTS=routes.experts,
        TOP_K=routes.top_k,
        RENORMALIZE=op.renormalize,
        SCORING=ops.Scoring(op.scoring).name,
        GROUPS=op.groups,
        TOP_GROUPS=op.top_groups,
        BEST=op.best_of_group,
        WIDTH=next_power_of_2(routes.experts),
        num_warps=1,
    )
    lists = routes.chosen, routes.order, routes.starts
    launch(_sort, (routes.experts,), step.batch.counts, *lists, TOP_K=routes.top_k)


def run_route_to_all(op: ops.RouteToAll, step: Step) -> None:
    routes = op.routes
    grid = routes.experts, cdiv(step.rows, SORT_LANES.value)
    launch(_route_to_all, grid, step.batch.counts, routes.chosen, routes.order, routes.starts)


def run_combine(op: ops.Combine, step: Step) -> None:
    weights = op.routes.weights if op.weighs else None
    count, arguments = op.x.shape[1], (step.batch.counts, op.x, weights, op.out)
    sizes = {"TOP_K": op.routes.top_k, "COUNT": count, "ACCUMULATE": op.accumulate}
    launch(_combine, (step.rows,), *arguments, **sizes, **over_a_row(count))


@kernel
def find_tile(
    starts: Pointer, tile: Block, EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tuple[Block, Block, Block]:
    """Each expert's assignments are cut into tiles. Returns this tile's expert, start and end."""
    expert = tl.arange(0, next_power_of_2(EXPERTS))
    first = tl.load(starts + expert, expert < EXPERTS, 0)
    end = tl.load(starts + expert + 1, expert < EXPERTS, 0)
    tiles = tl.cdiv(end - first, TILE_ROWS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    ours = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(expert * ours), tl.sum((first + within * TILE_ROWS) * ours), tl.sum(end * ours)


@kernel
def _ranks(merit: Block, PICKS: tl.constexpr) -> Block:
    """Each entry's place among the largest, lower index first among equals, or else PICKS."""
    index, rank = tl.arange(0, merit.shape[0]), tl.full(merit.shape, PICKS, tl.int32)
    merit = tl.where(merit == merit, merit, float("inf"))  # A NaN is chosen, so that it shows.
    for place in range(PICKS):
        left = tl.where(rank < PICKS, float("-inf"), merit)
        best = tl.min(tl.where((rank == PICKS) & (left == tl.max(left)), index, merit.shape[0]))
        rank = tl.where(index == best, place, rank)
    return rank


@kernel
def _in_best_groups(
    merit: Block,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BEST: tl.constexpr,
) -> Block:
    expert, group = tl.arange(0, merit.shape[0])[None, :], tl.arange(0, next_power_of_2(GROUPS))
    member = expert // SIZE == group[:, None]
    own = tl.where(member, merit[None, :], float("-inf"))
    best = tl.max(own, 1)
    if BEST > 1:
        best += tl.max(tl.where(expert == tl.argmax(own, 1)[:, None], float("-inf"), own), 1)
    kept = _ranks(best, TOP_GROUPS) < TOP_GROUPS
    return tl.max((member & kept[:, None]).to(tl.int32), 0) > 0


@kernel
def _pick(
    counts: Pointer,
    scores: Pointer,
    bias: Pointer,
    expert_scales: Pointer,
    table: Pointer,
    tokens: Pointer,
    sampled: Pointer,
    chosen: Pointer,
    weights: Pointer,
    scale: float,
    epsilon: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BEST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, WIDTH)
    if row >= count_rows(counts):
        return
    merit = tl.load(scores + row * EXPERTS + expert, expert < EXPERTS, float("-inf"))
    if SCORING != "SOFTMAX":
        weight = activate(merit, "SIGMOID") if SCORING == "SIGMOID" else tl.sqrt(softplus(merit))
        merit = weight if bias is None else weight + tl.load(bias + expert, expert < EXPERTS, 0.0)
    else:
        weight = tl.exp(merit - tl.max(merit))
        merit = weight if TOP_GROUPS < GROUPS else merit
    merit = tl.where(expert < EXPERTS, merit, float("-inf"))
    if TOP_GROUPS < GROUPS:
        kept = _in_best_groups(merit, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, BEST)
        merit = tl.where(kept, merit, float("-inf"))
    rank = _ranks(merit, TOP_K)
    if table is not None:  # From here on a lane stands for a pick, and not for an expert.
        rank = expert
        listed = table + token_of(tokens, sampled, row) * TOP_K + rank
        expert = tl.load(listed, rank < TOP_K, 0.0).to(tl.int32)
        weight = tl.gather(weight, expert, 0)
    if RENORMALIZE:
        weight /= tl.sum(tl.where(rank < TOP_K, weight, 0.0)) + epsilon
    elif SCORING == "SOFTMAX":
        weight /= tl.sum(weight)
    if expert_scales is not None:
        weight *= tl.load(expert_scales + expert, expert < EXPERTS, 0.0)
    tl.store(chosen + row * TOP_K + rank, expert, rank < TOP_K)
    tl.store(weights + row * TOP_K + rank, weight * scale, rank < TOP_K)


@kernel
def _sort(
    counts: Pointer, chosen: Pointer, order: Pointer, starts: Pointer, TOP_K: tl.constexpr
) -> None:
    expert, lane = tl.program_id(0), tl.arange(0, SORT_LANES)
    assignments = count_rows(counts) * TOP_K
    place = 0
    for first in range(0, assignments, SORT_LANES):
        place += tl.sum(
            (tl.load(chosen + first + lane, first + lane < assignments, expert) < expert).to(
                tl.int32
            )
        )
    for first in range(0, assignments, SORT_LANES):
        ours = (tl.load(chosen + first + lane, first + lane < assignments, -1) == expert).to(
            tl.int32
        )
        tl.store(order + place + tl.cumsum(ours, 0) - 1, first + lane, ours > 0)
        place += tl.sum(ours)
    tl.store(starts + expert + 1, place)


@kernel
def _route_to_all(counts: Pointer, chosen: Pointer, order: Pointer, starts: Pointer) -> None:
    rows, expert = count_rows(counts), tl.program_id(0)
    row = tl.program_id(1) * SORT_LANES + tl.arange(0, SORT_LANES)
    assignment = row * tl.num_programs(0) + expert
    tl.store(chosen + assignment, expert, row < rows)
    tl.store(order + expert * rows + row, assignment, row < rows)
    tl.store(starts + expert + 1, (expert + 1) * rows)


@kernel
def _combine(
    counts: Pointer,
    x: Pointer,
    weights: Pointer,
    out: Pointer,
    TOP_K: tl.constexpr,
    COUNT: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    if row >= count_rows(counts):
        return
    sums = (
        tl.load(out + row * COUNT + k, k < COUNT) if ACCUMULATE else tl.zeros((WIDTH,), tl.float32)
    )
    for rank in tl.static_range(TOP_K):
        assignment = row * TOP_K + rank
        weight = 1.0 if weights is None else tl.load(weights + assignment)
        sums += tl.load(x + assignment * COUNT + k, k < COUNT) * weight
    tl.store(out + row * COUNT + k, sums, k < COUNT)
