// The tile_sums of portable.cpp, for the Vector of either x86 instruction set.

u64 sum_lanes(Vector lanes) {
    u64 sum = 0;
    for (unsigned i = 0; i < sizeof(Vector) / sizeof(u64); ++i) sum += lanes[i];
    return sum;
}

template <int SHARE>
Sums tile_sums(const u8* tile, Lookahead& lookahead) {
    constexpr int BLOCK = SHARE * Lookahead::STEP / 4;
    Lookahead ahead = lookahead;
    Vector sums[2] = {};
    for (int line = 0; line < TILE_WORDS; line += BLOCK) {
        ahead.request();
        for (int j = line; j < line + BLOCK; j += sizeof(Vector) / 4) {
            for (int s = 0; s < 2; ++s) sums[s] += word_products(tile + 4 * j, KEYS.word[s] + j);
        }
    }
    lookahead = ahead;
    return {sum_lanes(sums[0]), sum_lanes(sums[1])};
}
