// Replaces per-tile counts by the sums over the earlier tiles of the segment; the extra last row
// gets the totals. A warp takes one column of one segment.

WARP_KERNEL scan_tiles(Batch batch, u32* counts, i64 columns) {
  if (warp_unit() >= batch.segments * columns) return;
  Job& job = batch.jobs[warp_unit() / columns];
  if (!job.counted) return;
  int column = warp_unit() % columns, tiles = tiles_of(job);
  u32* cells = counts + job.row * columns + column;

  u32 total = 0;
  for (int first = 0; first < tiles; first += 32) {
    int t = first + lane();
    u32 count = t < tiles ? cells[t * columns] : 0, upto = warp_scan(count);
    if (t < tiles) cells[t * columns] = total + upto - count;
    total += __shfl_sync(ALL_LANES, upto, 31);
  }
  if (lane() == 0) {
    cells[tiles * columns] = total;
    if (column == 0) job.total = total;
  }
}
