// Copies each job's other segment to its own.

WARP_KERNEL copy_tiles(Batch batch) {
  __shared__ Tile tiles[WARPS];
  if (warp_unit() >= batch.units) return;
  Place place(batch);
  load_tile(tiles[warp()], batch.others, place.job.other, place, batch.cast);
  store_tile(tiles[warp()], batch.spans, place.job.segment, place);
}
