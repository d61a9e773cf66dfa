"""The pretend GPU's kernels with gates, residuals and groups; see pretend_gpu.py."""

import re

import torch
from oracle import values_of
from pretend_memory import FLOAT_TYPES, assert_aligned, floats, memory, output, rows_of, values

from nvfp4_cutlass.formats import scaling

BAND_TILES = 8


def integers(address, *shape):
    return memory(address, shape, dtype=torch.int32)


def arranged_positions(size):
    k = torch.arange(size)
    return k // 64 * 64 + k % 4 * 16 + k // 8 % 2 * 8 + k // 16 % 4 * 2 + k // 4 % 2


def experts_of(ids, pairs):
    given = memory(ids.data, (pairs,), dtype=torch.int64 if ids.are_64_bit else torch.int32)
    return given.long().where((given >= 0) & (given < ids.experts), -1)


def rows_when_sorted(experts):
    """Within an expert the order is backwards, since nothing may depend on it."""
    order = (
        len(experts) - 1 - experts.flip(0).where(experts.flip(0) >= 0, 2**40).argsort(stable=True)
    )
    return order.argsort().where(experts >= 0, -1)


def write_table(table, counts):
    tiles, first = [], 0
    for group, count in enumerate(counts):
        for done in range(0, count, BAND_TILES * table.tile_tokens):
            tokens = min(BAND_TILES * table.tile_tokens, count - done)
            tiles += [
                (group, first + done, tokens, i) for i in range(-(-tokens // table.tile_tokens))
            ]
        first += count
    assert len(tiles) <= table.most_tiles
    tiles += [(0, 0, 0, 0)] * (table.most_tiles + 1 - len(tiles))
    integers(table.tiles, len(tiles), 4).copy_(torch.tensor(tiles))


def run_routing(args):
    if args.ends:
        ends = integers(args.ends, args.groups).clamp(0, args.rows).cummax(0).values
        write_table(args.first, ends.diff(prepend=ends.new_zeros(1)).tolist())
        output(args.out, (1, args.rows, args.columns))[0, ends[-1] :] = 0
    elif args.ids.data:
        experts = experts_of(args.ids, args.rows)
        for table in (args.first, args.second):
            write_table(table, experts[experts >= 0].bincount().tolist())
        if args.used_rows:
            integers(args.used_rows, 1)[0] = (experts >= 0).sum()
        if args.overlap:
            assert args.late_tiles > 0
            integers(args.overlap, 2)[1] = args.reports
        rows = integers(args.rows_of_pairs, args.rows).copy_(rows_when_sorted(experts))
        (pairs,) = (rows >= 0).nonzero(as_tuple=True)
        integers(args.tokens_of_rows, args.rows)[rows[pairs].long()] = (pairs // args.top_k).int()
    if (job := args.arrangement).rows:
        assert_aligned(job.source, 8)
        if job.source.scales.data:
            source = values(job.source, "nvfp4", 1, job.rows, job.k)[0].bfloat16().view(torch.int16)
        else:
            source = memory(
                job.source.data, (job.rows, job.k), (job.source.row_stride // 2, 1), torch.int16
            )
        places = torch.arange(job.rows)
        if job.places:
            places = integers(job.places, job.rows * job.copies).long()
            source = source.repeat_interleave(job.copies, 0)
        to, kept = memory(job.to, source.shape, dtype=torch.int16), places >= 0
        to[places[kept, None], arranged_positions(job.k)] = source[kept]


def run_combine(args):
    pairs, width = args.tokens * args.top_k, args.vectors * 8
    assert (args.out.data | args.out.row_stride * 2) % 16 == 0 and args.out.column_stride == 1
    places = integers(args.rows_of_pairs, pairs).long()
    rows = memory(args.rows, (pairs, width), dtype=FLOAT_TYPES[args.out.type])
    add_slots(args, args.tokens, args.top_k, rows[places].double(), places >= 0)


def add_slots(args, tokens, top_k, by_pair, has_expert):
    weighted = by_pair * floats(args.weights, tokens, top_k, 0).reshape(-1, 1)
    total = weighted.where(has_expert[:, None], 0).view(tokens, top_k, -1).sum(1)
    output(args.out, (1, *total.shape)).copy_(total.float())


def activated(args, value, up=None):
    curve = args.activation
    if curve.curve == 1:
        g = value.clamp(max=curve.limit)
        value = g * torch.sigmoid(curve.linear * g + curve.cubic * g**3)
        up = up if up is None else up.clamp(-curve.limit, curve.limit) + curve.up_offset
    elif curve.curve:
        value = torch.nn.functional.gelu(value) if curve.curve == 2 else value.relu() ** 2
    return value if up is None else value * up


def store(args, value):
    if args.residual.data:
        value = value + output(args.residual, value.shape)
    output(args.out, value.shape).copy_(value)


def run_finish_fusion(args):
    shape = (1 + bool(args.up.data), args.batch, args.m, args.n)
    store(args, activated(args, *memory(args.workspace, shape, dtype=torch.float32)))


def check_for_sm90_grouped(args):
    assert args.k % 64 == 0 and not args.residual.data and args.a.scales.data is None
    assert_aligned(args.a, 16)
    for weights in (args.b, args.up):
        assert_aligned(weights, 16, 4)
        scales = weights.scales
        assert scales.batch_stride % 16 == 0 and scales.group_stride in (0, 4)
        assert args.n % 4 == 0 or ((scales.data or 0) | scales.row_stride_1) % 16 == 0


def check_for_expert_gemv(args):
    slots = args.groups.top_k if args.weights.data else 1
    assert args.k % 32 == 0 and args.n % 4 == 0 and slots * -(-args.k // 128) <= 256
    assert args.groups.most_tiles <= 32 and args.b.scales.group_stride == 4
    for operand in (args.a, args.b, args.up):
        assert_aligned(operand, 16, 2)
    assert_one_set_of_strides(args)


def assert_one_set_of_strides(args):
    assert not args.up.data or all(
        getattr(of_b, name) == getattr(of_up, name)
        for of_b, of_up in ((args.b, args.up), (args.b.scales, args.up.scales))
        for name, _ in of_b._fields_
        if "stride" in name
    )


def check_for_cutlass_groups(args):
    out, size = args.out, FLOAT_TYPES[args.out.type].itemsize
    assert out.column_stride == 1 and args.n % 8 == 0 and args.k % 32 == 0
    assert (out.data | out.row_stride * size | out.batch_stride * size) % 16 == 0
    assert not args.activation.curve and not args.residual.data and args.groups.tiles
    assert_aligned(args.a, 16)
    for weights in (args.b, args.up):
        assert_aligned(weights, 16, 16)
        assert not weights.data or weights.scales.group_stride == 512


def is_cutlass(name):
    return name.startswith(("sm100", "sm120"))


def tile_tokens(name):
    if is_cutlass(name):
        return 128
    return int(re.search(r"\dx(\d+)", name)[1])


def grouped_rows(name, args):
    """For each row that is computed: its group, its row of the output, and its row of `a`."""
    groups = args.groups
    if groups.ids.data:
        experts = experts_of(groups.ids, groups.most_tiles)
        (pairs,) = (experts >= 0).nonzero(as_tuple=True)
        return experts[pairs], pairs, pairs // (1 if args.weights.data else groups.top_k)
    table, size = integers(groups.tiles, groups.most_tiles + 1, 4), tile_tokens(name)
    assert not table[-1].any()
    found = [
        (group, first + token)
        for group, first, tokens, index in table.tolist()
        for token in range(index * size, min(tokens, (index + 1) * size))
    ]
    experts, rows = torch.tensor(found, dtype=torch.int64).view(-1, 2).T
    return experts, rows, integers(groups.gather, args.m)[rows].long() if groups.gather else rows


def report_or_wait(name, args):
    due = integers(args.overlap, 2)[1:]
    if not args.is_second:
        rows, tokens = map(int, re.search(r"(\d+)x(\d+)", name).groups())
        due -= args.queue.sm_count * (2 if tokens <= 32 else 1) * rows // 16
    assert not due, "the second product would wait for ever"


def multiply(name, args):
    kind = "nvfp4" if is_cutlass(name) else name.split("-")[1]
    alpha = floats(args.alpha, 1, 1, 1)
    sides = [
        (
            values(b, "nvfp4", args.batch, args.n, args.k),
            floats(b.global_scale, args.batch, args.n, 1)[:, None] * alpha * number,
            floats(bias, args.batch, args.n, 0)[:, None],
        )
        for b, bias, number in (
            (args.b, args.bias, args.host_alpha),
            (args.up, args.up_bias, args.up_alpha),
        )
        if b.data
    ]

    def tokens(batch, rows):
        scale = floats(args.a.global_scale, batch, rows, 1)[..., None]
        if kind == "nvfp4" and not args.a.scales.data:
            x = rows_of(args.a, batch, rows, args.k, FLOAT_TYPES[args.unrounded])
            blocks, each = x.float().view(batch * rows, -1, 16), scale.float().reshape(-1, 1)
            bits = scaling.max_scales(blocks, each)
            rounded = values_of(scaling.encode_blocks(blocks, bits, each), bits.clamp(max=126))
            return (
                rounded.where(bits.repeat_interleave(16, -1) < 127, torch.nan).view(x.shape) * scale
            )
        return values(args.a, kind, batch, rows, args.k) * scale

    def products(a, group=slice(None)):
        return [(a @ b[group].mT * s[group] + bias[group]).float() for b, s, bias in sides]

    if not args.groups.most_tiles:
        store(args, activated(args, *products(tokens(args.batch, args.m))))
        return
    experts, rows, sources = grouped_rows(name, args)
    a = tokens(1, max(sources.tolist(), default=0) + 1)[0]
    if name.startswith("sm90_grouped"):
        a = a[:, arranged_positions(args.k)]
    each = torch.empty(len(sides), len(rows), args.n)
    for group in experts.unique():
        each[:, experts == group] = torch.stack(products(a[sources[experts == group]], group))
    if is_cutlass(name):
        output(args.out, (len(sides), args.m, args.n))[:, rows] = each.to(
            FLOAT_TYPES[args.out.type]
        )
        return
    results = activated(args, *each)
    if name.startswith("expert_gemv") and args.weights.data:
        by_pair = torch.zeros(args.groups.most_tiles, args.n).index_copy_(0, rows, results)
        has_expert = experts_of(args.groups.ids, len(by_pair)) >= 0
        add_slots(args, args.m, args.groups.top_k, by_pair, has_expert)
        return
    if getattr(args, "overlap", None):
        report_or_wait(name, args)
    if getattr(args, "arranges_output", False):
        results[:, arranged_positions(args.n)] = results.clone()
    output(args.out, (1, args.m, args.n))[0, rows] = results.to(FLOAT_TYPES[args.out.type])
