"""The router, in Numba CUDA: ids[t], weights[t] = the best k experts of logits[t], best first.

One warp owns one token. Each lane holds a run of neighbouring experts of one group in registers,
so the lower lane always has the lower index. Choices become integer keys of the same order, and
each lane sorts its own. A slot then costs one warp-wide maximum and one vote, and the lane that
wins moves on to its next key. Indices take no part in any of this: each slot finds its own
afterwards, all slots at once, in the winner's unsorted keys. Given ids skip all but the weighing.

Further warps work out a shared expert's gate, each for one token.

Numba widens arithmetic to 64 bits, which the casts undo. Reference: cumoe.reference.route.
"""

from typing import TYPE_CHECKING, Any

from numba import cuda
from numba.cuda import libdevice, types
from numba.cuda.extending import register_jitable
from numpy import float32, int32, int64, uint8, uint32

from ..runtime import intrinsics as ptx

if TYPE_CHECKING:
    from .route import Settings

ALL_LANES = 0xFFFFFFFF
NO_KEY = int32(-(2**31))
"""Below the key of any float. It marks padding, dropped groups and lanes that have run out."""

ZERO, ONE, LOWEST = float32(0), float32(1), float32("-inf")
LOG2_E = float32(1.4426950408889634)
SUM_FLOOR = float32(1e-20)
_BYTES = {None: 0, "bfloat16": 2, "float16": 2, "float32": 4}
NO_GATE = "float32", "float32", 1, 1


def flip(bits: Any) -> Any:
    """Between sign-and-magnitude and two's complement, either way."""
    return int32(bits ^ (int32(bits >> 31) & 0x7FFFFFFF))


def key_of(value: Any) -> Any:
    """An integer that orders as `value` does, with NaN as -inf and -0 as +0."""
    return flip(libdevice.float_as_int(libdevice.fmaxf(value + ZERO, LOWEST)))


def value_of(key: Any) -> Any:
    return libdevice.int_as_float(flip(key))


def sigmoid(x: Any) -> Any:
    return ptx.rcp_ftz(ONE + ptx.ex2_ftz(x * -LOG2_E))


def exp(x: Any) -> Any:
    return ptx.ex2(x * LOG2_E)


def sqrt_softplus(x: Any) -> Any:
    return libdevice.sqrtf(libdevice.fmaxf(x, ZERO) + libdevice.log1pf(exp(-libdevice.fabsf(x))))


def divide(a: Any, b: Any) -> Any:
    """`a / b` for a normal `b`, with no slow path. The correction makes `b / b` exactly 1."""
    inverse = ptx.rcp_ftz(b)
    quotient = a * inverse
    return libdevice.fmaf(libdevice.fmaf(-quotient, b, a), inverse, quotient)


for _function in flip, key_of, value_of, sigmoid, exp, sqrt_softplus, divide:
    register_jitable(_function)


def gate_function(x_type: str, weight_type: str, columns: int, width: int) -> Any:
    """`weigh(x, start, weight, lane)`: the gate of the token whose row begins at `start`."""
    load_token, load_weight = (ptx.float_loader(dtype, width) for dtype in (x_type, weight_type))
    steps = -(-columns // (32 * width))

    def weigh(x: Any, start: Any, weight: Any, lane: Any) -> Any:
        total = ZERO
        for step in range(steps):  # With no branch around them, the loads all overlap.
            column = (32 * step + lane) * width
            inside = min(column, columns - width)
            values, factors, part = load_token(x, start + inside), load_weight(weight, inside), ZERO
            for i in range(width):
                part = libdevice.fmaf(values[i], factors[i], part)
            total += cuda.selp(column < columns, part, ZERO)
        for step in range(5):
            total += cuda.shfl_xor_sync(ALL_LANES, total, 1 << step)
        return sigmoid(total)

    return register_jitable(weigh)


def build(settings: "Settings") -> tuple[Any, tuple[Any, ...]]:
    """The kernel and its signature. Whatever it takes from this scope is a constant."""
    rule = settings.rule
    k, n_groups, top_groups = rule.k, rule.n_groups, rule.top_groups
    warps, group_lanes, run = settings.warps, settings.group_lanes, settings.run
    experts, group_size = settings.experts, settings.experts // n_groups
    is_padded = 32 * run > experts
    is_softmax, is_sigmoid = rule.score == "softmax", rule.score == "sigmoid"
    is_sparsemixer, margin = rule.score == "sparsemixer", float32(2 * rule.jitter)
    is_top2, normalize = rule.group_score == "top2", rule.normalize
    has_bias, has_expert_scale = settings.bias is not None, settings.expert_scale is not None
    is_given, has_token_ids = settings.ids is not None, settings.token_ids is not None
    is_scaled, logit_scale = rule.logit_scale != 1, float32(rule.logit_scale)
    is_capped, cap = rule.softcap is not None, float32(rule.softcap or 1)
    inverse_cap, may_take_dropped = ONE / cap, rule.dropped_score is not None
    dropped_score = float32(rule.dropped_score or 0)
    by_score = (has_bias or n_groups > 1) and rule.choose_by == "scores"
    # The softmax's denominator cancels where the best scores are renormalised.
    needs_row_sum = is_softmax and (has_bias or n_groups > 1 or is_given or not normalize)
    depth = min(run, max(k, 2))  # of a lane's keys, only so many can matter
    queue_size = depth + 1
    group_steps = group_lanes.bit_length() - 1
    rival_steps = -(-n_groups // group_lanes)
    slot_steps = (min(k, 32) - 1).bit_length()
    lane_slots = -(-k // 32)

    def run_reader(dtype: str, width: int) -> Any:
        load = ptx.float_loader(dtype, width)

        def read_run(values: Any, pointer: Any, start: Any, count: Any) -> None:
            for access in range(run // width):
                for i in range(width):
                    values[access * width + i] = LOWEST
                if not is_padded or access * width < count:
                    vector = load(pointer, start + access * width)
                    for i in range(width):
                        values[access * width + i] = vector[i]

        return register_jitable(read_run)

    read_logits = run_reader(settings.logits, settings.logits_width)
    read_bias = run_reader(settings.bias or "float32", settings.bias_width)
    load_logit = ptx.float_loader(settings.logits, 1)
    load_expert_scale = ptx.float_loader(settings.expert_scale or "float32", 1)
    has_gate, weigh = settings.gate is not None, gate_function(*settings.gate or NO_GATE)
    bias_bytes = experts * _BYTES[settings.bias]
    gate_bytes = settings.gate.columns * _BYTES[settings.gate.weight] if settings.gate else 0

    def adjusted(logit: Any) -> Any:
        if is_scaled:
            logit = logit * logit_scale
        return cap * libdevice.tanhf(logit * inverse_cap) if is_capped else logit

    def run_of(lane: Any) -> Any:
        """A lane's first expert, and the experts from there to the end of its group."""
        group, offset = lane >> group_steps, (lane & (group_lanes - 1)) * run
        count = group_size - offset if group < n_groups else 0
        return int32(group * group_size + offset), int32(count)

    def softmax_terms(row: Any) -> Any:
        """`peak` and `factor` such that a score is `exp(logit - peak) * factor`."""
        peak = row[0]
        for i in range(1, run):
            peak = libdevice.fmaxf(peak, row[i])
        peak = value_of(ptx.redux_max(key_of(peak)))
        if not needs_row_sum:
            return peak, ONE
        total = ZERO
        for i in range(run):
            total += exp(row[i] - peak)
        for step in range(5):
            total += cuda.shfl_xor_sync(ALL_LANES, total, 1 << step)
        return peak, ptx.rcp_ftz(total)

    def score_of(logit: Any, peak: Any, factor: Any) -> Any:
        if is_softmax:
            return exp(logit - peak) * factor
        return sigmoid(logit) if is_sigmoid else sqrt_softplus(logit)

    def sparsemixer(logits: Any, start: Any, expert: Any) -> Any:
        """An expert's softmax among those that rank below it, and come close to it."""
        best, total = adjusted(load_logit(logits, start + expert)[0]), ONE
        for other in range(experts):
            logit = adjusted(load_logit(logits, start + other)[0])
            is_below = (logit < best) | ((logit == best) & (other > expert))
            if is_below & (best - logit <= margin * libdevice.fmaxf(libdevice.fabsf(logit), best)):
                total += exp(logit - best)
        return divide(ONE, total)

    def insert(queue: Any, key: Any) -> None:
        """Keep the best keys, in descending order."""
        for i in range(depth):
            queue[i], key = max(queue[i], key), min(queue[i], key)

    def is_group_kept(first: Any, second: Any, lane: Any) -> Any:
        """Whether this lane's group is among the best, given each lane's two best keys."""
        for step in range(group_steps):
            other = cuda.shfl_xor_sync(ALL_LANES, first, 1 << step)
            if is_top2:
                second = max(second, cuda.shfl_xor_sync(ALL_LANES, second, 1 << step))
                second = max(second, min(first, other))
            first = max(first, other)
        merit = value_of(first)
        if is_top2:
            merit = libdevice.fmaxf(merit + value_of(second), LOWEST)

        # The lanes of a group share out its comparisons with the other groups.
        group, member = int32(lane >> group_steps), int32(lane & (group_lanes - 1))
        own_lanes = uint32(((1 << group_lanes) - 1) << (lane - member))
        place = int32(0)
        for step in range(rival_steps):
            rival = int32(step * group_lanes + member)
            theirs = cuda.shfl_sync(ALL_LANES, merit, int32(rival * group_lanes))
            is_ahead = (theirs > merit) | ((theirs == merit) & (rival < group))
            votes = cuda.ballot_sync(ALL_LANES, is_ahead & (rival < n_groups))
            place = int32(place + cuda.popc(uint32(votes & own_lanes)))
        return place < top_groups

    def drop(queue: Any, keys: Any, count: Any) -> None:
        """Take this lane out of the choice, or give all its experts the score of dropped ones."""
        queue[0] = NO_KEY
        if may_take_dropped:
            for i in range(run):
                keys[i] = key_of(dropped_score) if i < count else NO_KEY
            for i in range(depth):
                queue[i] = key_of(dropped_score) if i < count else NO_KEY

    def select(queue: Any, lane: Any, slot_keys: Any, slot_lanes: Any) -> None:
        """Merge the lanes' queues, noting each slot's key and the lane that it came from."""
        lower_lanes = cuda.lanemask_lt()
        for slot in range(k):
            is_best = queue[0] == ptx.redux_max(queue[0])
            wins = is_best & (uint32(cuda.ballot_sync(ALL_LANES, is_best) & lower_lanes) == 0)
            if wins:
                slot_keys[slot], slot_lanes[slot] = queue[0], lane
            for i in range(depth):
                queue[i] = cuda.selp(wins, queue[i + 1], queue[i])

    def expert_of(slot: Any, keys: Any, slot_keys: Any, slot_lanes: Any) -> Any:
        key, owner = slot_keys[slot], slot_lanes[slot]
        index = int32(run - 1)
        for i in range(run - 2, -1, -1):
            index = cuda.selp(keys[owner, i] == key, int32(i), index)
        # Equal keys of one lane fill neighbouring slots, in the order of their indices.
        earlier = uint32(slot - 1)
        while earlier < k and slot_keys[earlier] == key and slot_lanes[earlier] == owner:
            earlier, index = uint32(earlier - 1), int32(index + 1)
            while keys[owner, uint32(index)] != key:
                index = int32(index + 1)
        return int32(run_of(owner)[0] + index)

    def given_expert(slot: Any, token: Any, table: Any, token_ids: Any, table_rows: Any) -> Any:
        """-1 if there is no such row of the table, or no such expert."""
        row = int64(token_ids[token]) if has_token_ids else int64(token)
        expert = int64(table[row * k + slot]) if 0 <= row < table_rows else -1
        return int32(expert if 0 <= expert < experts else -1)

    scoring = adjusted, run_of, softmax_terms, score_of, sparsemixer
    for function in *scoring, insert, is_group_kept, drop, select, expert_of, given_expert:
        register_jitable(function)

    def route(
        logits: Any,
        stride: Any,
        bias: Any,
        expert_scale: Any,
        table: Any,
        token_ids: Any,
        table_rows: Any,
        ids: Any,
        weights: Any,
        tokens: Any,
        scale: Any,
        x: Any,
        x_stride: Any,
        gate_weight: Any,
        gates: Any,
        gated_tokens: Any,
    ) -> None:
        warp, lane = uint32(cuda.threadIdx.x) >> 5, int32(cuda.threadIdx.x & 31)
        token = uint32(cuda.blockIdx.x * warps + warp)
        keys = cuda.shared.array((warps, 32, run), int32, alignment=16)[warp]
        slot_keys = cuda.shared.array((warps, k), int32)[warp]
        slot_lanes = cuda.shared.array((warps, k), uint8)[warp]
        first, count = run_of(lane)
        ptx.griddep_launch_dependents()
        if token == 0:  # The experts' weights have pushed these out of L2 since the last call.
            for offset in range(128 * lane, bias_bytes, 128 * 32):
                ptx.prefetch(bias, offset)
            for offset in range(128 * lane, gate_bytes, 128 * 32):
                ptx.prefetch(gate_weight, offset)
        ptx.griddep_wait()
        if token >= tokens:
            if has_gate and token - tokens < gated_tokens:
                gates[token - tokens] = weigh(x, (token - tokens) * x_stride, gate_weight, lane)
            return

        # Score.
        row, offsets = cuda.local.array(run, float32), cuda.local.array(run, float32)
        read_logits(row, logits, token * stride + first, count)
        if has_bias:
            read_bias(offsets, bias, first, count)
        if is_scaled or is_capped:
            for i in range(run):
                row[i] = adjusted(row[i]) if not is_padded or i < count else LOWEST
        peak, factor = softmax_terms(row) if is_softmax else (ZERO, ONE)

        if not is_given:
            # Sort within the lane.
            queue = cuda.local.array(queue_size, int32)
            for i in range(queue_size):
                queue[i] = NO_KEY
            for i in range(run):
                choice = score_of(row[i], peak, factor) if by_score else row[i]
                if has_bias:
                    choice += offsets[i]
                key = key_of(choice) if not is_padded or i < count else NO_KEY
                keys[lane, i] = key
                insert(queue, key)

            # Choose groups, then experts.
            if top_groups < n_groups and not is_group_kept(queue[0], queue[1], lane):
                drop(queue, keys[lane], count)
            select(queue, lane, slot_keys, slot_lanes)
            cuda.syncwarp(ALL_LANES)

        # Weigh, a slot to a lane.
        scores, total = cuda.local.array(lane_slots, float32), ZERO
        for i in range(lane_slots):
            slot = uint32(32 * i + lane)
            if slot < k:
                if is_given:
                    expert = given_expert(slot, token, table, token_ids, table_rows)
                else:
                    expert = expert_of(slot, keys, slot_keys, slot_lanes)
                ids[token * k + slot] = expert
                if is_given and expert < 0:
                    scores[i] = ZERO
                    continue
                if is_sparsemixer:
                    scores[i] = sparsemixer(logits, token * stride, expert)
                else:
                    logit = adjusted(load_logit(logits, token * stride + expert)[0])
                    scores[i] = score_of(logit, peak, factor)
                total += scores[i]
                if has_expert_scale:  # which is no part of the sum
                    scores[i] *= load_expert_scale(expert_scale, expert)[0]
        if normalize:
            for step in range(slot_steps):
                total += cuda.shfl_xor_sync(ALL_LANES, total, 1 << step)
        for i in range(lane_slots):
            slot = uint32(32 * i + lane)
            if slot < k:
                score = divide(scores[i], total + SUM_FLOOR) if normalize else scores[i]
                weights[token * k + slot] = score * scale

    def pointer(dtype: str | None) -> Any:
        return types.CPointer(getattr(types, dtype or "int32"))

    raw = pointer("uint8")
    inputs = raw, types.int64, raw, raw, pointer(settings.ids), pointer(settings.token_ids)
    results = pointer("int32"), pointer("float32")
    gate = raw, types.int64, raw, pointer("float32"), types.uint32
    return route, (*inputs, types.uint32, *results, types.uint32, types.float32, *gate)
