// Drives the host kernels without Python, so that they can run under sanitizers.
//
//   fuzz_host FIRST_SEED ROUNDS
//
// Each round encodes a random update, then unpacks and swaps damaged copies of its bodies, under
// records that pass check_records. Every buffer is an allocation of exactly its promised size.
// All instruction sets must agree on everything. The last line of output holds the totals.
#include <cstdio>
#include <memory>
#include <random>

#include "batch.h"

using namespace sparsesync;

#define CHECK(condition)                                                                     \
    if (!(condition)) {                                                                      \
        std::fprintf(stderr, "seed %ld, line %d: %s\n", long(seed), __LINE__, #condition);   \
        std::exit(1);                                                                        \
    }

namespace {

using Bytes = std::vector<u8>;

i64 seed, accepted, refused;
u64 checksum;
std::mt19937_64 rng;

// No expression draws twice in an unspecified order, so a seed means the same on every compiler.
i64 below(i64 limit) { return i64(rng() % u64(limit)); }
u64 random_bits(i64 count) { return rng() >> 1 >> (63 - count); }

template <class T, class Vector>
Array<T> array(Vector& vector) {
    return {vector.data(), i64(vector.size())};
}

// One segment, cut into spans that each have their own allocation.
struct Weights {
    Element element;
    std::vector<Bytes> memory;
    std::vector<Span> spans;
    SegmentRow row;

    Weights(Element element, const Bytes& bytes) : element(element) {
        const i64 width = element.width, length = i64(bytes.size()) / width;
        for (i64 at = 0, count; at < length; at += count) {
            count = below(2) ? length - at : 1 + below(length - at);
            const i64 stride = below(4) ? 1 : 2;
            u8* const data = memory.emplace_back(((count - 1) * stride + 1) * width).data();
            for (i64 i = 0; i < count; ++i) {
                std::memcpy(data + i * stride * width, &bytes[(at + i) * width], width);
            }
            spans.push_back({i64(data), 0, count, at, NO_CAST, 1, {count}, {stride}});
        }
        row = {0, i64(spans.size()), length};
    }

    Views views() const { return {element, array<const Span>(spans), {&row, 1}}; }
};

struct Lists {
    std::vector<i32> positions;
    Bytes values;
    i64 start = 0, count;

    Lists(i64 count, int width) : positions(count), values(count * width), count(count) {}
    Changes changes() {
        return {array<i32>(positions), array<u8>(values), {&start, 1}, {&count, 1}};
    }
};

struct Body {
    Record record;
    Bytes data;
};

Body encode(InstructionSet set, const Weights& old, const Weights& now, Form form) {
    Batches batches(set);
    const int width = old.element.width;
    const i64 most = old.row.length;
    i64 start, count;
    batches.compare(old.views(), now.views(), false, {&most, 1}, most, {&start, 1}, {&count, 1});
    Lists lists(count, width);
    batches.collect(lists.changes(), width);
    Body body{{}, Bytes(aligned(std::min(plain_size(count, width), most * width)))};
    batches.pack(now.views(), lists.changes(), form, array<u8>(body.data), {&body.record, 1});
    body.data.resize(body.record.size);
    return body;
}

bool passes_check_records(const Record& record, i64 length, int width) {
    const i64 size = record.size, count = record.count;
    if (count > length || size > length * width) return false;
    if (record.form == PLAIN) return size == plain_size(count, width);
    if (record.form == DENSE) return count == 0 && size == length * width;
    return count > 0 && count <= 4 * (size - HEADER_BYTES) && size % 4 == 0;
}

void damage(Body& body) {
    Bytes& data = body.data;
    const i64 size = data.size(), kind = below(9);
    if (size < HEADER_BYTES + 4) {
        if (size) data[below(size)] = u8(rng());
        return;
    }
    u8* const word = &data[4 * (2 + below(CLASSES))];
    if (kind == 0) {
        data[below(HEADER_BYTES)] ^= 1 << below(8);
    } else if (kind == 1) {
        data[below(size)] ^= 1 << below(8);
    } else if (kind == 2) {  // keeps the number of ones, as a rule
        const i64 at = below(size - 1);
        std::swap(data[at], data[at + 1]);
    } else if (kind == 3) {
        const u8 filling = below(2) ? 0 : 255;
        std::fill(data.begin() + below(size), data.end(), filling);
    } else if (kind == 4) {  // another mode
        word[3] = u8((word[3] & 3) | below(64) << 2);
    } else if (kind == 5) {  // a class takes another's changes
        std::swap_ranges(word, word + 4, &data[4 * (2 + below(CLASSES))]);
    } else if (kind == 6) {
        const u32 value = u32(random_bits(below(33)));
        store(&data[4 * below(2)], value);
    } else if (kind == 7) {
        const u8 filling = u8(rng());
        data.resize(std::max<i64>(0, size + 4 * (below(16) - 8)), filling);
        body.record.size = u32(data.size());
    } else {  // more or fewer changes, by both accounts
        const u32 more = u32(below(9) - 4);
        store(word, load<u32>(word) + more);
        body.record.count += more;
        body.record.form = COMPACT;
    }
}

// Returns the digest that the body leads to, or 0 if it is refused.
u64 decode(InstructionSet set, const Weights& base, const Body& body) {
    Batches batches(set);  // with fresh scratch, which is then no larger than was asked for
    const Bytes data = body.data;
    Lists lists(body.record.count, base.element.width);
    bool valid;
    u64 before, result, digest;
    Sums promised, shift;
    batches.unpack(base.views(), {&body.record, 1}, array<const u8>(data), lists.changes(),
                   {{&valid, 1}, {&before, 1}, {&result, 1}, {&promised, 1}});
    batches.swap(base.views(), lists.changes(), {&shift, 1});
    CHECK(shift.first == promised.first && shift.second == promised.second);
    batches.digest(base.views(), {&digest, 1});
    CHECK(digest == (valid && body.record.form != DENSE ? result : before));
    batches.swap(base.views(), lists.changes(), {&shift, 1});
    batches.digest(base.views(), {&digest, 1});
    CHECK(digest == before);
    return valid ? result : 0;
}

void round_of(const std::vector<NamedSet>& sets) {
    const int layouts[][3] = {{1, 3, 4}, {1, 0, 0},  {2, 7, 8},   {2, 7, 8}, {2, 10, 5},
                              {2, 0, 0}, {4, 23, 8}, {8, 52, 11}, {8, 0, 0}};
    const int* const layout = layouts[below(std::size(layouts))];
    const Element element{layout[0], layout[1], layout[2], NO_CAST, 0, 0};
    const int width = element.width, reach = int(below(8 * width));
    const i64 edges[] = {-1, 0, 1, CHUNK, CHUNK + 1};
    const i64 length = below(4) ? 1 + below(1500) : CHUNK + edges[below(5)];
    const i64 rarity = 1 + below(i64(1) << below(8));
    const u64 varying = ~u64(0) >> below(64 - element.exponent_shift);
    Bytes old_bytes(length * width), new_bytes(length * width);
    for (i64 i = 0; i < length; ++i) {
        u64 bits = rng() & varying;
        std::memcpy(&old_bytes[i * width], &bits, width);
        const u64 step = 1 + random_bits(reach);
        if (below(rarity) == 0) bits += below(2) ? step : -step;
        std::memcpy(&new_bytes[i * width], &bits, width);
    }
    const Weights old(element, old_bytes), now(element, new_bytes);
    const Form form = below(8) ? COMPACT : PLAIN;
    const Body sound = encode(sets[0].kernels, old, now, form);
    for (const NamedSet& set : sets) {
        CHECK(encode(set.kernels, old, now, form).data == sound.data);
        CHECK(decode(set.kernels, old, sound) == sound.record.result);
    }
    for (u8 byte : sound.data) checksum = mix(checksum + byte);

    for (int attempt = 0; attempt < 12; ++attempt) {
        Body body = sound;
        do damage(body);
        while (below(3) == 0);
        if (!passes_check_records(body.record, length, width)) continue;
        const Weights& base = below(8) ? old : now;
        const u64 result = decode(sets[0].kernels, base, body);
        for (size_t i = 1; i < sets.size(); ++i) {
            CHECK(decode(sets[i].kernels, base, body) == result);
        }
        ++(result ? accepted : refused);
        checksum = mix(checksum + result);
    }
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 3) return std::fputs("usage: fuzz_host FIRST_SEED ROUNDS\n", stderr), 2;
    const i64 first = std::atol(argv[1]), rounds = std::atol(argv[2]);
    for (seed = first; seed < first + rounds; ++seed) {
        rng.seed(seed);
        round_of(instruction_sets());
    }
    std::printf("%ld %ld %016lx\n", long(accepted), long(refused), long(checksum));
}
