// Which entries of a sum one of its terms has. A term's record is padded with empty groups, so that a warp may read
// several with no test.
#pragma once

#include "common/base.cuh"

// For a group of 32 consecutive outputs.
template <class Offset> struct alignas(2 * sizeof(Offset)) Presence {
  Offset first;  // how many of the term's entries lie before the group
  u32 mask;      // a bit per output

  DEVICE bool has(u32 bit) const { return mask >> bit & 1; }
  DEVICE Offset entry(u32 bit) const { return u64(first) + __popc(mask & ((1u << bit) - 1)); }  // wraps on junk
  DEVICE Offset entry_or_none(u32 bit) const { return has(bit) ? entry(bit) : -1; }
};
static_assert(sizeof(Presence<int>) == 8 && sizeof(Presence<i64>) == 16, "presence.py sizes the records");
