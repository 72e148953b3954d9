// A stable transpose that moves each entry once, for patterns whose neighbouring entries have nearby columns.
//
// The columns are cut into buckets, each of which fits a tile, and the entries into slices. The probe judges the
// pattern by a few slices. The survey leaves a visit with each bucket that a slice meets: the slice's number, and a
// mask of its entries there. A block then gathers a bucket's entries in their stored order, sorts them and writes them
// side by side. The probe or the survey may refuse, and only then do the radix passes behind them run.
// Places have 32 bits, unsigned.
#pragma once

#include "sparse/transposition.cuh"

constexpr int SLICE_WORDS = SLICE / WARP;
constexpr u32 NO_BUCKET = ~0u;
static_assert(SPAN == WARP * WARP && SLICE == 256);

struct alignas(16) SliceMask { u32 of[SLICE_WORDS]; };

// A slice's number above its count of entries in the bucket, so that visits compare as their slices do.
struct Visit {
  u32 bits;

  DEVICE static Visit of(u32 first_entry, u32 count) { return {first_entry + count - 1}; }
  DEVICE u32 first_entry() const { return bits / SLICE * SLICE; }
  DEVICE u32 count() const { return bits % SLICE + 1; }
};

// The rows of 32 entries. An entry's row is `first` plus the marks up to its own. In a span with empty rows, `first`
// has IS_LISTED set, and the sum is a place in the span's list of rows.
struct alignas(8) RowMarks {
  static constexpr u32 IS_LISTED = 1u << 31;
  u32 first, marks;
};

// The probe writes it, and clears the buckets' counts behind it.
struct SurveyState { u32 refused, is_halved, ticket, has_lists; };

struct alignas(8) BucketCounts { u32 visits, entries; };

struct Buckets { BUCKETS_FIELDS; };

// The workspace, by the offsets in `Buckets`. Two halved buckets share a whole one's room for visits.
struct Survey {
  const Buckets& buckets;
  char* workspace;
  int is_halved;

  DEVICE static Survey after_probe(const Buckets& buckets, char* workspace) {
    return {buckets, workspace, int(reinterpret_cast<SurveyState*>(workspace)->is_halved)};
  }

  DEVICE int bits() const { return buckets.bits - is_halved; }
  DEVICE u32 total() const { return buckets.total << is_halved; }
  DEVICE u32 most_visits() const { return MOST_VISITS >> is_halved; }

  template <class T> DEVICE T* at(i64 offset) const { return reinterpret_cast<T*>(workspace + offset); }
  DEVICE SurveyState& state() const { return *at<SurveyState>(0); }
  DEVICE u64* counts() const { return at<u64>(sizeof(SurveyState)); }
  DEVICE u32* starts() const { return at<u32>(buckets.starts); }
  DEVICE Visit* visits(u32 bucket) const { return at<Visit>(buckets.visits) + bucket * most_visits(); }
  DEVICE SliceMask* masks(u32 bucket) const { return at<SliceMask>(buckets.masks) + bucket * most_visits(); }
  DEVICE RowMarks* row_marks() const { return at<RowMarks>(buckets.row_marks); }
  DEVICE u32* row_list(u32 entry) const { return at<u32>(buckets.row_lists) + entry / SPAN * SPAN; }

  DEVICE static BucketCounts unpacked(u64 counts) { return {u32(counts), u32(counts >> 32)}; }
};

// The buckets of a slice's entries, eight in each lane.
struct SliceBuckets {
  u32 of[SLICE_WORDS];
  SliceMask left;  // the entries that exist, and that no visit has had

  DEVICE SliceBuckets() {
    UNROLL for (u32& word : left.of) word = ALL_LANES;
  }

  // Calls `visit(bucket, mask)` for each bucket, in the whole warp alike, until that gives false. Gives whether it
  // never did. A bucket is found in the first word that has it, so the words before that need no ballot.
  template <class VisitBucket> DEVICE bool take_each(VisitBucket visit) {
    UNROLL for (int first = 0; first < SLICE_WORDS; first++) {
      ROLLED while (left.of[first]) {
        const u32 bucket = __shfl_sync(ALL_LANES, of[first], 31 - __clz(left.of[first]));
        SliceMask mask;
        UNROLL for (int i = 0; i < SLICE_WORDS; i++) {
          mask.of[i] = i < first ? 0 : __ballot_sync(ALL_LANES, of[i] == bucket);
          left.of[i] ^= mask.of[i];
        }
        if (!visit(bucket, mask)) return false;
      }
    }
    return true;
  }
};
