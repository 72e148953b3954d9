// A warp's stable sort of one slice by zone, with the zones in no particular order. See buckets.cuh.
//
// Each lane counts its consecutive entries in a byte per zone, so that one addition sums a quad's counts. The sums
// are exact modulo 2^32. A byte overflows only past the slice's last entry, and so into bytes that no entry reads.
#pragma once

#include "common/pack.cuh"
#include "sparse/buckets.cuh"

constexpr u32 EACH_BYTE = 0x01010101;
using FourCounters = Pack<u32, 4>;

DEVICE void load_lane_words(const u32* from, LaneWords& to) {
  UNROLL for (int first = 0; first < LANE_ENTRIES; first += 4) {
    const Pack<u32, 4> words = load_pack<4, true>(from + first);
    UNROLL for (int i = 0; i < 4; i++) to[first + i] = words.of[i];
  }
}

// The whole warp calls each method.
struct SliceSort {
  static constexpr int ROUND = WARP / QUAD;  // quads that are summed at once, with a lane for each zone

  struct Storage {
    alignas(16) u32 counters[WARPS][MOST_QUADS * WARP];  // by quad, then by lane
    alignas(16) Record records[WARPS][SLICE];
  };

  Storage& shared;
  int zone_bits;

  DEVICE u32* counters() const { return shared.counters[warp_id()]; }
  DEVICE static int first_entry() { return lane_id() * LANE_ENTRIES; }

  DEVICE static Record record(const LaneWords& column, int i) {
    const u32 four_places = first_entry() * EACH_BYTE + (i < 4 ? 0x03020100 : 0x07060504);
    return __byte_perm(four_places, column[i], 0x40 + i % 4);
  }

  // From every 32nd entry, as coalesced loads give them, to consecutive ones.
  DEVICE void deal(LaneWords& column) const {
    UNROLL for (int i = 0; i < LANE_ENTRIES; i++) counters()[i * WARP + lane_id()] = column[i];
    __syncwarp();
    load_lane_words(counters() + first_entry(), column);
    __syncwarp();
  }

  // As most slices of a narrow band are. The first vote checks each lane's first entry, and spares most other slices
  // the second.
  DEVICE bool is_one_zone(const LaneWords& column) const {
    if (__any_sync(ALL_LANES, (column[0] ^ column[1]) >> zone_bits)) return false;
    const u32 first = __shfl_sync(ALL_LANES, column[0], 0);
    u32 differing = 0;
    UNROLL for (int i = 1; i < LANE_ENTRIES; i++) differing |= column[i] ^ first;
    return !__any_sync(ALL_LANES, differing >> zone_bits);
  }

  // Turns a round's counters into the slots where each lane's entries start, from slot `begin` on. Four lanes share a
  // quad's counters, and each then calls `action` for a zone. Gives the next round's first slot.
  template <class Action>
  DEVICE u32 place_round(const SliceGroups& quads, u32 first_quad, u32 begin, Action action) const {
    const u32 number = first_quad + lane_id() / QUAD, part = lane_id() % QUAD;
    u32* mine = counters() + first_quad * WARP + first_entry();
    LaneWords counted = {}, before;
    if (number < quads.count) load_lane_words(mine, counted);
    u32 sum = 0;
    UNROLL for (int i = 0; i < LANE_ENTRIES; i++) {
      before[i] = sum;
      sum += counted[i];
    }
    const u32 neighbour = shuffle_xor(sum, 1), half = sum + neighbour, other_half = shuffle_xor(half, 2);
    const u32 total = half + other_half, count = __byte_perm(total, 0, 0x4440 + part);  // no zone has the whole slice
    const u32 end = begin + warp_inclusive_sum(count);
    const u32 quad_begin = __shfl_sync(ALL_LANES, end - count, lane_id() - part);
    const u32 zone_begins = ((total << 8) + quad_begin) * EACH_BYTE;
    const u32 part_begins = zone_begins + (part & 1 ? neighbour : 0) + (part & 2 ? other_half : 0);
    if (number < quads.count) UNROLL for (int first = 0; first < LANE_ENTRIES; first += 4) {
      FourCounters begins;
      UNROLL for (int i = 0; i < 4; i++) begins.of[i] = part_begins + before[first + i];
      store_pack<true>(mine + first, begins);
    }
    const u32 zone = __shfl_sync(ALL_LANES, quads.lanes_group, number) * QUAD + part;
    if (count) action(zone, end - count, count);
    return __shfl_sync(ALL_LANES, end, WARP - 1);
  }

  // Leaves the sorted records in shared memory. Gives false, before any `action`, if the slice meets too many quads.
  template <class Action> DEVICE bool sort_zones(const LaneWords& column, Action action) const {
    const SliceGroups quads(column, zone_bits + QUAD_BITS, (warp_id() * MOST_QUADS * WARP + lane_id()) * sizeof(u32));
    if (quads.count > MOST_QUADS) return false;
    ROLLED for (u32 word = lane_id() * 4; word < quads.count * WARP; word += 4 * WARP)
      store_pack<true>(counters() + word, FourCounters{});
    __syncwarp();
    // Counts an entry, and gives its byte as it was. The atomic spares it a wait for the entry before.
    auto take = [&](int i) {
      u32* counter = reinterpret_cast<u32*>(reinterpret_cast<char*>(shared.counters) + u32(quads.label[i]));
      const u32 shift = (column[i] >> zone_bits) * 8;  // taken modulo 32
      return __funnelshift_r(atomicAdd(counter, __funnelshift_l(0, 1, shift)), 0, shift) % SLICE;
    };
    UNROLL for (int i = 0; i < LANE_ENTRIES; i++) take(i);
    __syncwarp();
    u32 begin = 0;
    ROLLED for (u32 first = 0; first < quads.count; first += ROUND) begin = place_round(quads, first, begin, action);
    __syncwarp();
    LaneWords slots;
    UNROLL for (int i = 0; i < LANE_ENTRIES; i++) slots[i] = take(i);
    UNROLL for (int i = 0; i < LANE_ENTRIES; i++) shared.records[warp_id()][slots[i]] = record(column, i);
    __syncwarp();
    return true;
  }

  // Writes the slice's sorted records to `out`, and calls `action(zone, first slot, count)` in some lane for each zone
  // that has entries. Gives false, and does neither, if the slice meets too many quads.
  template <class Action> DEVICE bool sort(const LaneWords& column, Record* out, Action action) const {
    if (is_one_zone(column)) {
      Pack<Record, LANE_ENTRIES> sorted;
      UNROLL for (int i = 0; i < LANE_ENTRIES; i++) sorted.of[i] = record(column, i);
      store_pack<true>(out + first_entry(), sorted);
      if (lane_id() == 0) action(column[0] >> zone_bits, 0, SLICE);
      return true;
    }
    if (!sort_zones(column, action)) return false;
    store_pack<true>(out + first_entry(), load_pack<LANE_ENTRIES, true>(shared.records[warp_id()] + first_entry()));
    return true;
  }
};
