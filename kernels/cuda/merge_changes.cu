// Makes one list of several steps' logs. A block takes a segment, a stretch at a time.
//
// The steps are taken back, newest first, in a mask of the elements that differ from the present
// ones. An entry whose bit is clear must set it, because its step changed that element. So a weight
// is read only where two steps meet. The mask then gives each entry its place in the list, where
// the oldest step writes last.

constexpr int MASK_SHARE = 8;  // the words of the mask that a thread counts
constexpr int MASK_WORDS = MASK_SHARE * SEGMENT_THREADS, STRETCH = 32 * MASK_WORDS;

// Calls `visit(index in the stretch, old value)` for each entry. Steps never overlap in time.
template <typename Visit>
DEVICE void take_back(const Log* logs, int steps, u32 from, Visit visit) {
  for (int step = steps - 1; step >= 0; --step) {
    const u32* positions = (const u32*)logs[step].positions;
    const Bits* olds = (const Bits*)logs[step].values;
    int count = logs[step].count, first = 0;
    for (int end = count; first < end;) {
      int middle = (first + end) / 2;
      if (positions[middle] < from) first = middle + 1;
      else end = middle;
    }
    for (int entry = first + threadIdx.x; entry < count; entry += SEGMENT_THREADS) {
      u32 i = positions[entry] - from;
      if (i >= STRETCH) break;
      visit(i, olds[entry]);
    }
    __syncthreads();
  }
}

// `logs` has `steps` rows for each segment, oldest first.
SEGMENT_KERNEL merge_changes(Batch batch, const Log* logs, i64 steps, u32* positions,
                             Bits* values) {
  __shared__ u32 differs[MASK_WORDS], places[MASK_WORDS];
  __shared__ BlockScan scan;
  Job& job = batch.jobs[blockIdx.x];
  if (!job.count) return;
  logs += blockIdx.x * steps, positions += job.start, values += job.start;
  u32 listed = 0, mine = threadIdx.x * MASK_SHARE;

  for (u32 from = 0; from < job.segment.length; from += STRETCH) {
    for (int w = threadIdx.x; w < MASK_WORDS; w += SEGMENT_THREADS) differs[w] = 0;
    __syncthreads();
    take_back(logs, steps, from, [&](u32 i, Bits old) {
      u32 bit = 1u << i % 32;
      if (atomicOr(&differs[i / 32], bit) & bit && old == value_at(batch, job, from + i))
        atomicAnd(&differs[i / 32], ~bit);
    });

    u64 found = 0, total;
    for (int w = 0; w < MASK_SHARE; ++w) found += __popc(differs[mine + w]);
    u32 place = listed + scan.before(found, total);
    for (int w = 0; w < MASK_SHARE; ++w)
      places[mine + w] = place, place += __popc(differs[mine + w]);
    listed += total;
    __syncthreads();

    take_back(logs, steps, from, [&](u32 i, Bits old) {
      u32 word = differs[i / 32], at = places[i / 32] + __popc(word & bits_below(i % 32));
      if (word >> i % 32 & 1) positions[at] = from + i, values[at] = old;
    });
  }
  if (threadIdx.x == 0) job.total = listed;
}
