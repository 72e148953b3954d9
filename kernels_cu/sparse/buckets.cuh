// A stable transpose that moves each entry once, for patterns whose neighbouring entries have nearby columns.
//
// The columns are cut into buckets, each of which fits a tile, and the entries into slices. The probe judges the
// pattern by a few slices. The survey writes a record of each entry, sorts a slice's records by zone, and leaves a
// parcel for each zone with its bucket. A block then gathers a bucket's entries in their stored order, sorts them and
// writes them side by side. The probe or the survey may refuse, and only then do the radix passes behind them run.
//
// A zone is a bucket, or 256 columns of a wider one. A quad is four neighbouring zones. Places have 32 bits, unsigned.
#pragma once

#include "sparse/transposition.cuh"

constexpr int LANE_ENTRIES = SLICE / WARP, MOST_ZONE_BITS = 8, QUAD_BITS = 2, QUAD = 1 << QUAD_BITS;
static_assert(SPAN == WARP * WARP && SLICE == 256 && MOST_QUADS == WARP);

using LaneWords = u32[LANE_ENTRIES];
using Record = u16;  // the low byte of an entry's column, above the entry's place in its slice

// After the last slice's records come some that fill a ragged tile: the last column, and the first place.
constexpr Record PADDING_RECORD = 0xFF00;
static_assert(PADDING == EntryTile::PAIR * WARP);

// The records of one slice in one zone. Parcels compare as their slices do, by `first_record`.
struct alignas(8) Parcel {
  u32 first_record;
  u16 count, zone;  // the zone is numbered within its bucket
};

// The rows of 32 entries: the last one's, and a mark on each other entry that ends a row. In a span with empty rows,
// `last` has IS_LISTED set, and counts through the span's list of rows.
struct alignas(8) RowMarks {
  static constexpr u32 IS_LISTED = 1u << 31;
  u32 last, marks;

  DEVICE u32 row_of(u32 place) const { return last - __popc(__funnelshift_r(marks, 0, place)); }
};

struct SurveyState { SURVEY_STATE_FIELDS; };

struct alignas(8) BucketCounts { u32 parcels, entries; };

struct Buckets { BUCKETS_FIELDS; };

static_assert(sizeof(BucketCounts) == BUCKET_COUNTS_BYTES && sizeof(Parcel) == PARCEL_BYTES);
static_assert(sizeof(Record) == RECORD_BYTES && sizeof(RowMarks) == ROW_MARKS_BYTES);

// The buckets, at the width that the probe chose.
struct Survey {
  const Buckets& buckets;
  int is_halved;

  DEVICE static Survey after_probe(const Buckets& buckets) { return {buckets, int(buckets.state->is_halved)}; }

  DEVICE int bits() const { return buckets.bits - is_halved; }
  DEVICE int zone_bits() const { return min(bits(), MOST_ZONE_BITS); }
  DEVICE u32 total() const { return buckets.total << is_halved; }

  DEVICE SurveyState& state() const { return *buckets.state; }
  DEVICE u64* counts() const { return buckets.counts; }
  DEVICE u32* starts() const { return buckets.starts; }
  DEVICE Parcel* parcels(u32 bucket) const { return buckets.parcels + bucket * MOST_PARCELS; }
  DEVICE Record* records() const { return buckets.records; }
  DEVICE static u32 first_padding(const Transposition& t) { return ceil_div(u32(t.entries), u32(SLICE)) * SLICE; }
  DEVICE RowMarks* row_marks() const { return buckets.row_marks; }
  DEVICE u32* row_list(u32 entry) const { return buckets.row_lists + entry / SPAN * SPAN; }

  DEVICE static BucketCounts unpacked(u64 counts) { return {u32(counts), u32(counts >> 32)}; }
};

// Numbers the groups of 2^bits columns, such as quads, that a slice meets. The order is arbitrary, and it gives up some
// time after MOST_QUADS. Each lane has consecutive entries.
struct SliceGroups {
  static constexpr int LABEL_STEP = WARP * sizeof(u32);
  int label[LANE_ENTRIES];  // `first_label` + LABEL_STEP * the number. Until then the group, as a negative number
  u32 count;
  u32 lanes_group = 0;  // the one whose number is this lane's

  DEVICE SliceGroups(const LaneWords& column, int bits, int first_label) {
    const int lanes_label = first_label + lane_id() * LABEL_STEP;
    UNROLL for (int i = 0; i < LANE_ENTRIES; i++) label[i] = __funnelshift_r(column[i], ~0u, bits);
    int next = first_label;
    u32 waiting = ALL_LANES;
    int least = label[0];
    ROLLED do {
      ROLLED do {
        const int group = __shfl_sync(ALL_LANES, least, highest_bit(waiting));
        UNROLL for (int& mine : label) mine = mine == group ? next : mine;
        lanes_group = next == lanes_label ? group : lanes_group;
        next += LABEL_STEP;
        waiting &= __ballot_sync(ALL_LANES, least != group);
      } while (waiting);
      least = label[1];
      UNROLL for (int i = 2; i < LANE_ENTRIES; i++) least = min(least, label[i]);
      waiting = __ballot_sync(ALL_LANES, least < 0);
    } while (waiting && next <= first_label + MOST_QUADS * LABEL_STEP);
    count = u32(next - first_label) / LABEL_STEP;
    lanes_group &= ~0u >> bits;
  }
};
