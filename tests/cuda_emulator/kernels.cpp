// The kernels, compiled for the host, with an entry point for each.
#include <head.cu>

#define UNCHECKED __attribute__((no_sanitize("thread"), noinline))

namespace {

const Job* current;
UNCHECKED Job argument() { return *current; }

}  // namespace

#if CONSUMERS == 0

extern "C" UNCHECKED const char* launch_anchor(const machine::Launch& launch, const Job& job) {
  current = &job;
  return machine::run(launch, 1, [] { anchor(argument()); });
}

#else

extern "C" UNCHECKED const char* launch_condition(const machine::Launch& launch, const Job& job) {
  current = &job;
  return machine::run(launch, 1, [] { condition(argument()); });
}

extern "C" UNCHECKED const char* launch_solve(const machine::Launch& launch, const Job& job) {
  current = &job;
  return machine::run(launch, CLUSTER, [] { solve(argument()); });
}

#endif
