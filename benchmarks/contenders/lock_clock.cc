// A library for LD_PRELOAD that adds up the CPU time of all threads while they hold Python's lock.
//
// It wraps the functions that take and release the lock. When the interpreter itself makes a thread give up the lock
// for a moment, that thread waits, and so its CPU clock stands still.
#include <dlfcn.h>
#include <time.h>

#include <atomic>
#include <cstdint>

namespace {

std::atomic<int64_t> total_nanoseconds;
thread_local int64_t taken_at;  // 0 while this thread does not hold the lock.

int64_t thread_nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

void start() { taken_at = thread_nanoseconds(); }

void stop() {
  if (taken_at) total_nanoseconds += thread_nanoseconds() - taken_at;
  taken_at = 0;
}

}  // namespace

#define TAKES_LOCK(name)                                                                 \
  void name(void* state) {                                                               \
    static const auto real = reinterpret_cast<void (*)(void*)>(dlsym(RTLD_NEXT, #name)); \
    real(state);                                                                         \
    start();                                                                             \
  }

// The functions have at most one argument and one result, which are both pointers.
#define RELEASES_LOCK(name)                                                               \
  void* name(void* state) {                                                               \
    static const auto real = reinterpret_cast<void* (*)(void*)>(dlsym(RTLD_NEXT, #name)); \
    stop();                                                                               \
    return real(state);                                                                   \
  }

extern "C" {

TAKES_LOCK(PyEval_RestoreThread)
TAKES_LOCK(PyEval_AcquireThread)
RELEASES_LOCK(PyEval_SaveThread)
RELEASES_LOCK(PyEval_ReleaseThread)
RELEASES_LOCK(_PyThreadState_DeleteCurrent)

// Returns the total so far. The caller must hold the lock.
double seconds_with_lock() {
  stop();
  start();
  return total_nanoseconds / 1e9;
}
}
