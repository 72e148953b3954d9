// Runs a launch: a block at a time, each thread a fiber that yields at every warp collective and barrier.
//
// It is stricter than a GPU. All lanes of a warp must reach the same collective, and all threads of a block the same
// barrier. Blocks run last to first, and the order of warps and lanes keeps changing, so that a missing barrier shows.
#pragma once

#include "fiber.h"

#ifdef __ELF__
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
#endif

namespace emulator {

constexpr unsigned WARP = 32;
struct Index { unsigned x, y, z; };

enum class Stop { collective, barrier, exit };
struct Site { Stop stop; const char* file; int line; };

// What the lanes of a warp bring to one collective.
struct Exchange { unsigned long long values[WARP]; unsigned ballot; };

// A thread's asynchronous copies to shared memory, which land only when it waits for them.
struct Copies {
  static constexpr int MOST = 64;
  struct { int* to; int value; } started[MOST];
  int count;
};

// Lives on the launcher's stack, so that the library's zeroed data is the kernel's shared memory and nothing else.
struct Launch {
  const char* arguments;
  char* message;
  unsigned long message_bytes;
  Index thread, block, threads, blocks;
  Fiber host, *fibers;
  Copies* copies;
  unsigned turn, phase;  // turn: how many threads of the block have had theirs in this phase
  Site warp_site, block_site;
  Exchange exchanges[2];  // a lane may be one collective ahead of a lane that has yet to read
  unsigned parity;
  bool failed;
};
static Launch* launch = reinterpret_cast<Launch*>(1);

inline Fiber* select_thread() {
  Launch& l = *launch;
  unsigned warp = l.turn / WARP, lane = l.turn % WARP, order = (l.phase + l.block.x) * 0x9E3779B1u >> 30;
  if (order & 1) warp = l.threads.x / WARP - 1 - warp;
  if (order & 2) lane = WARP - 1 - lane;
  l.thread.x = warp * WARP + lane;
  return &l.fibers[l.thread.x];
}

inline void fail(const char* problem, Site site) {
  Launch& l = *launch;
  __builtin_snprintf(l.message, l.message_bytes, "%s, at %s:%d (block %u, thread %u)", problem, site.file, site.line,
                     l.block.x, l.thread.x);
  l.failed = true;
  transfer(&l.fibers[l.thread.x], &l.host);
}

inline bool differ(Site a, Site b) { return a.stop != b.stop || a.line != b.line; }

__attribute__((noinline)) static void yield(Site site) {
  Launch& l = *launch;
  Fiber* self = &l.fibers[l.thread.x];
  if (l.turn % WARP == 0) l.warp_site = site;
  if (differ(site, l.warp_site))
    fail("the lanes of a warp diverge", site.stop == Stop::exit ? l.warp_site : site);
  if (++l.turn % WARP == 0) {
    if (site.stop == Stop::collective) {
      l.turn -= WARP;
      l.parity ^= 1;
    } else {
      if (l.turn == WARP) l.block_site = site;
      if (differ(site, l.block_site))
        fail("not every thread reaches the barrier", site.stop == Stop::exit ? l.block_site : site);
      if (l.turn == l.threads.x) {
        if (site.stop == Stop::exit) return transfer(self, &l.host);
        l.turn = 0;
        l.phase++;
      }
    }
  }
  transfer(self, select_thread());
}

inline const Exchange& exchange(unsigned mask, unsigned long long value, bool vote, const char* file, int line) {
  Site site{Stop::collective, file, line};
  if (mask != ~0u) fail("a warp mask does not name all 32 lanes", site);
  Exchange& shared = launch->exchanges[launch->parity];
  unsigned lane = launch->thread.x % WARP;
  shared.values[lane] = value;
  shared.ballot = (shared.ballot & ~(1u << lane)) | unsigned(vote) << lane;
  yield(site);
  return shared;
}

__attribute__((no_sanitize("address"))) inline void poison_shared_memory() {
#ifdef __ELF__
  for (volatile char* byte = __bss_start; byte != _end; byte++) *byte = char(0xFB);
#endif
}

inline int run(void (*body)(), const char* arguments, unsigned blocks, unsigned threads, char* message,
               unsigned long message_bytes) {
  Launch l{arguments, message, message_bytes, {}, {}, {threads, 1, 1}, {blocks, 1, 1}};
  launch = &l;
  char* stacks = static_cast<char*>(__builtin_malloc(threads * (STACK_BYTES + sizeof(Fiber) + sizeof(Copies))));
  if (!stacks) return __builtin_snprintf(message, message_bytes, "no memory for the threads' stacks");
  l.fibers = reinterpret_cast<Fiber*>(stacks + threads * STACK_BYTES);
  l.copies = reinterpret_cast<Copies*>(l.fibers + threads);
  for (l.block.x = blocks; l.block.x-- > 0 && !l.failed;) {
    poison_shared_memory();
    for (unsigned thread = 0; thread < threads; thread++) {
      prepare(l.fibers[thread], stacks + thread * STACK_BYTES, body);
      l.copies[thread].count = 0;
    }
    l.turn = l.phase = 0;
    transfer(&l.host, select_thread());
  }
  __builtin_free(stacks);
  return l.failed;
}

// Arguments arrive one after another, each at a multiple of 8 bytes.
template <class T> T next_argument(const char*& at) {
  T value;
  __builtin_memcpy(&value, at, sizeof(T));
  at += (sizeof(T) + 7) / 8 * 8;
  return value;
}

template <unsigned long... SIZES, class... Parameters> void call(void (*kernel)(Parameters...)) {
  static_assert(((SIZES == sizeof(Parameters)) && ...), "the declared signature differs from the kernel's");
  struct InOrder { InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); } };
  const char* at = launch->arguments;
  InOrder{kernel, next_argument<Parameters>(at)...};
}

}  // namespace emulator

#define EMULATOR_ENTRY(name, kernel, ...)                                                                       \
  extern "C" int name(const char* arguments, unsigned blocks, unsigned threads, char* message, unsigned long bytes) { \
    auto body = [] {                                                                                            \
      emulator::call<__VA_ARGS__>(kernel);                                                                      \
      emulator::yield({emulator::Stop::exit, "", 0});                                                           \
    };                                                                                                          \
    return emulator::run(body, arguments, blocks, threads, message, bytes);                                     \
  }
