// unpack, pass 3, after the survey and its scan: the first entry of each class in each tile.
// It also restates the counts in the terms of `read_bodies`, whose ranks run on across classes.
// The last tile gets every entry that is left, so `place_changes` meets any rank that is too high.

SEGMENT_KERNEL split_ranks(Batch batch, const u32* ranks, u32* counts, u32* bounds) {
  __shared__ int firsts[CLASSES + 1];
  const Job& job = batch.jobs[blockIdx.x];
  if (!job.counted) return;
  ranks += job.slot, counts += job.row * CLASSES, bounds += job.row * CLASSES;
  if (threadIdx.x <= CLASSES) {
    int first = 0;
    for (u32 c = 0; c < threadIdx.x; ++c) first += count_in(job.header[2 + c]);
    firsts[threadIdx.x] = first;
  }
  __syncthreads();

  int cells = tiles_of(job) * CLASSES;
  if (threadIdx.x < CLASSES) bounds[cells + threadIdx.x] = firsts[threadIdx.x + 1];
  for (int cell = threadIdx.x; cell < cells; cell += SEGMENT_THREADS) {
    int first = firsts[cell % CLASSES], end = firsts[cell % CLASSES + 1];
    u32 rank = counts[cell] + (first ? ranks[first - 1] + 1 : 0);
    counts[cell] = rank;
    bounds[cell] = lower_bound(ranks, first, end, rank);
  }
}
