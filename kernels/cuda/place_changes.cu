// unpack, pass 4: finds the element that each rank names, and lists the new values by position.

// A tile's entries of one class. The tile numbers its entries from 0, class after class.
struct Share {
  int end;    // one past the last of those numbers
  int entry;  // what to add to such a number to find it in `ranks`
  u32 rank;   // of the class's first member in the tile
};

WARP_KERNEL place_changes(Batch batch, const u32* ranks, const Bits* steps, const u32* counts,
                          const u32* bounds, u32* positions, Bits* values) {
  __shared__ Tile tiles[WARPS];
  __shared__ ClassIndex indices[WARPS];
  __shared__ Share all_shares[WARPS][CLASSES];
  __shared__ u32 all_marks[WARPS][TILE / GROUP];
  if (warp_unit() >= batch.units) return;
  Place place(batch);
  Job& job = place.job;
  if (!job.counted) return;
  Share* shares = all_shares[warp()];
  u32* marks = all_marks[warp()];

  int first = 0, count = 0, earlier = 0;
  i64 cell = place.row * CLASSES + lane();
  if (lane() < CLASSES) {
    first = bounds[cell];
    count = bounds[cell + CLASSES] - first;
    earlier = first - bounds[job.row * CLASSES + lane()];
  }
  int end = warp_scan(count), entries = __shfl_sync(ALL_LANES, end, 31);
  if (!entries) return;
  if (lane() < CLASSES) shares[lane()] = {end, first - (end - count), counts[cell]};
  for (int g = 0; g < GROUPS; ++g) marks[lane() * GROUPS + g] = 0;

  Tile& tile = tiles[warp()];
  ClassIndex& index = indices[warp()];
  load_tile(tile, batch.spans, job.segment, place, batch.cast);
  index.build(batch, tile, job.header[0]);

  Sums shift;
  for (int n = lane(), c = 0; n < entries; n += 32) {
    while (shares[c].end <= n) ++c;
    i64 entry = job.slot + shares[c].entry + n;
    u32 rank = ranks[entry] - shares[c].rank;
    // Checked against the tile as it is now, in case the weights were written since the survey.
    int i = rank < index.size(c) ? index.select(rank, c) : TILE;
    if (i >= place.count) {
      job.malformed = 1;
      break;
    }
    Bits before = tile.element(i), after = ordered(batch, ordered(batch, before) + steps[entry]);
    tile.element(i) = after;
    atomicOr(&marks[i / GROUP], 1u << i % GROUP);
    shift.add_change(*batch.keys, place.from + i, before, after);
  }
  __syncwarp();

  int marked = 0;
  for (int g = 0; g < GROUPS; ++g) marked += __popc(marks[lane() * GROUPS + g]);
  i64 next = job.start + warp_sum(earlier);
  next += warp_scan(marked) - marked;
  for (int g = 0; g < GROUPS; ++g) {
    for (u32 mask = marks[lane() * GROUPS + g]; mask; mask &= mask - 1, ++next) {
      int i = lane() * ROW + g * GROUP + __ffs(mask) - 1;
      positions[next] = place.from + i;
      values[next] = tile.element(i);
    }
  }
  shift.flush(job.shift);
}
