// The digest's sums and, in the same read, the size of each class in each tile of a counted job.

WARP_KERNEL survey_tiles(Batch batch, u32* counts) {
  __shared__ Tile tiles[WARPS];
  __shared__ ClassIndex indices[WARPS];
  if (warp_unit() >= batch.units) return;
  Place place(batch);
  Job& job = place.job;
  Tile& tile = tiles[warp()];
  load_tile(tile, batch.spans, job.segment, place, batch.cast);

  Sums sums;
  sums.add_tile(*batch.keys, tile, place.tile);
  sums.flush(job.sums);
  if (!job.counted) return;

  ClassIndex& index = indices[warp()];
  index.build(batch, tile, job.header[0]);
  if (lane() < CLASSES) counts[place.row * CLASSES + lane()] = index.size(lane());
}
