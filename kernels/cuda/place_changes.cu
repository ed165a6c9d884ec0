// unpack, pass 2, the one read of the weights: the base's digest, and the element that each rank
// names. The list comes out in the order of the body, by class and then by position.

SWEEP_KERNEL place_changes(Batch batch, const u32* ranks, const Bits* steps, u32* positions,
                           Bits* values) {
  __shared__ Round round;
  Job& job = batch.jobs[blockIdx.x];
  if (!job.counted) return;
  ranks += job.slot, steps += job.slot, positions += job.start, values += job.start;
  Sweep sweep(batch, job);
  Sums shift;
  Cursor cursors[TURNS];
#pragma unroll
  for (int t = 0; t < TURNS; ++t) {
    cursors[t].open(job.header, warp() + t * SWEEP_WARPS);
    // `read_bodies` lets ranks run on from class to class.
    if (cursors[t].entry) cursors[t].passed = ranks[cursors[t].entry - 1] + 1;
  }
  int low = job.header[0];

  for (int from = 0; from < sweep.length; from += ROUND) {
    u32 firsts[TURNS];
    Bits moves[TURNS];
    peek(cursors, ranks, steps, firsts, moves, [&](int t) { return cursors[t].passed; });
    sweep.read<true>(from, &round);
    __syncthreads();
    round.index(batch, low);
    __syncthreads();

#pragma unroll
    for (int t = 0; t < TURNS; ++t) {
      Cursor& cursor = cursors[t];
      if (cursor.entry == cursor.end) continue;
      Members members(round, warp() + t * SWEEP_WARPS);
      Bits step = moves[t];
      for (u32 rank = firsts[t], taken;
           (taken = __popc(__ballot_sync(ALL_LANES, rank < members.total)));) {
        u32 i = members.select(rank), entry = cursor.entry + lane();
        if (rank < members.total && from + i >= sweep.length) {
          job.malformed = 1;
        } else if (rank < members.total) {
          Bits before = round.element(i), after = ordered(batch, ordered(batch, before) + step);
          positions[entry] = from + i, values[entry] = after;
          shift.add_change(*batch.keys, from + i, before, after);
        }
        cursor.entry += taken;
        if (taken < 32) break;
        rank = (entry += 32) < cursor.end ? ranks[entry] - cursor.passed : ROUND;
        step = entry < cursor.end ? steps[entry] : 0;
      }
      cursor.passed += members.total;
    }
    __syncthreads();
  }
#pragma unroll
  for (int t = 0; t < TURNS; ++t)
    if (cursors[t].entry < cursors[t].end) job.malformed = 1;
  sweep.sums.flush(job.sums);
  shift.flush(job.shift);
}
