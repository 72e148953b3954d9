// Fibers: stacks that take turns on one host thread.
#pragma once

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif
#if !defined(__x86_64__) || !defined(__ELF__)
#define EMULATOR_UCONTEXT
#endif
#ifdef EMULATOR_UCONTEXT
#define _XOPEN_SOURCE 700
#include <ucontext.h>
#endif

namespace emulator {

// Not a power of two, so that the tops of the stacks fall in different cache sets.
constexpr unsigned long STACK_BYTES = (128 << 10) + 576;

#ifdef EMULATOR_UCONTEXT  // portable, but each switch is a system call

struct Fiber { ucontext_t context; };

inline void prepare(Fiber& fiber, char* stack, void (*body)()) {
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = stack;
  fiber.context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&fiber.context, body, 0);
}
inline void transfer(Fiber* from, Fiber* to) { swapcontext(&from->context, &to->context); }

#else

struct Fiber { void** top; };

extern "C" __attribute__((visibility("hidden"))) void transfer(Fiber* from, Fiber* to);
asm(R"(
  .pushsection .text
transfer:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

inline void prepare(Fiber& fiber, char* stack, void (*body)()) {
#ifdef __SANITIZE_ADDRESS__
  __asan_unpoison_memory_region(stack + STACK_BYTES - 4096, 4096);  // the last fiber here never returned
#endif
  constexpr int SAVED_REGISTERS = 6;
  void** end = reinterpret_cast<void**>(stack + STACK_BYTES);
  end[-1] = nullptr;  // where `body` would return to
  end[-2] = reinterpret_cast<void*>(body);
  fiber.top = end - 2 - SAVED_REGISTERS;
}

#endif

}  // namespace emulator
