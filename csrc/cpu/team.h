// OpenMP's threads, for work so short that they must all be on a core when it needs them.
#pragma once

#include <omp.h>
#include <time.h>

#include <algorithm>
#include <atomic>

namespace fastflow {

// A thread that shares its core with another program is off it for milliseconds at a time, and the
// rest wait for it. So a team keeps an account of the time that it saves over one thread, and while
// that is overdrawn the caller works alone. No result depends on the number of threads.
class Team {
 public:
  // Calls body(thread, threads) on each thread of a parallel region of up to `most`.
  template <class Body>
  void run(int most, Body body) const {
    const double start = now(CLOCK_MONOTONIC);
    const int threads = start < alone_until_ ? 1 : most;
    double least = 1e30;  // the processor time of the thread that was given least
#pragma omp parallel num_threads(threads) reduction(min : least)
    {
      const double before = threads > 1 ? now(CLOCK_THREAD_CPUTIME_ID) : 0;
      body(omp_get_thread_num(), omp_get_num_threads());
      if (threads > 1) {
#pragma omp barrier
        least = now(CLOCK_THREAD_CPUTIME_ID) - before;
      }
    }
    if (threads == 1) return;
    const double end = now(CLOCK_MONOTONIC);
    const double balance = balance_ + kUseful * threads * least - (end - start);
    balance_ = std::clamp(balance, 0.0, kMostSaved);
    if (balance < 0) alone_until_ = end + std::min(-balance * kRest, kLongestRest);
  }

 private:
  // Seconds: enough for a stray interruption, and little for a new neighbour to use up.
  static constexpr double kMostSaved = 0.02;
  // Of the threads' processor time. Waiting uses it too, so two that share one core must not tie.
  static constexpr double kUseful = 0.7;
  // How many times a loss the caller works alone, so that trying again costs a few per cent.
  static constexpr double kRest = 60, kLongestRest = 2;

  static double now(clockid_t clock) {
    timespec time;
    clock_gettime(clock, &time);
    return double(time.tv_sec) + 1e-9 * double(time.tv_nsec);
  }

  mutable std::atomic<double> balance_{kMostSaved / 10}, alone_until_{0};
};

}  // namespace fastflow
