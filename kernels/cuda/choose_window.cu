// pack, pass 1: each tile's first entry and, for a counted job, the window of exponents.

SEGMENT_KERNEL choose_window(Batch batch, const u32* positions, const Bits* values, u32* bounds) {
  constexpr int EXPONENTS = WIDTH == 8 ? 2048 : 256;
  __shared__ u32 histogram[EXPONENTS];
  Job& job = batch.jobs[blockIdx.x];
  int count = job.count;
  if (!count) return;
  positions += job.start, values += job.start;

  for (int t = threadIdx.x; t <= tiles_of(job); t += SEGMENT_THREADS)
    bounds[job.row + t] = lower_bound(positions, 0, count, t * TILE);
  if (!job.counted) return;

  for (int e = threadIdx.x; e < EXPONENTS; e += SEGMENT_THREADS) histogram[e] = 0;
  __syncthreads();
  for (int entry = threadIdx.x; entry < count; entry += SEGMENT_THREADS)
    atomicAdd(&histogram[exponent_of(batch, values[entry])], 1u);
  __syncthreads();
  if (threadIdx.x == 0) {
    int percentile = batch.exponent_mask;
    for (int above = histogram[percentile]; above <= count / 1000;)
      above += histogram[--percentile];
    job.header[0] = greatest(percentile + 2 - CLASSES, 0);
  }
}
