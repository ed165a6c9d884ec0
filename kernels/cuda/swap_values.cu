// Exchanges listed values with those in the weights. A warp takes CHUNK entries.

WARP_KERNEL swap_values(Batch batch, const u32* positions, Bits* values) {
  if (warp_unit() >= batch.units) return;
  Job& job = owner(batch);
  positions += job.start, values += job.start;
  int first = (warp_unit() - job.unit) * CHUNK, end = least(first + CHUNK, (int)job.count);

  Sums shift;
  for (int entry = first + lane(); entry < end; entry += 32) {
    u32 position = positions[entry];
    Bits& element = element_at(batch, job, position);
    Bits before = element, after = values[entry];
    element = after;
    values[entry] = before;
    shift.add_change(*batch.keys, position, before, after);
  }
  shift.flush(job.shift);
}
