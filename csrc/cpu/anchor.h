// The anchor: the prior, the solver's step, and the whole solver for a program without a UNet.
#pragma once

#include "simd.h"

namespace fastflow {
namespace {

struct Attribute {
  int first, last;  // its columns
  float spread, uniform;

  int size() const { return last - first; }
  template <class T>
  INLINE T to_state(T probability) const {
    return (probability - uniform) * spread;
  }
};

template <class Body>
INLINE void for_attributes(const Program& p, Body body) {
  for (int a = 0, first = 0; a < p.attributes; first += p.sizes[a++]) {
    const int size = p.sizes[a];
    body(Attribute{first, first + size, size / __builtin_sqrtf(float(size - 1)), 1.0f / size});
  }
}

INLINE void advance(const Evaluation& e, Floats out, void* x, void* y) {
  const Floats from = load(x), slope = e.u * load(y) + e.v * out;
  store(y, from + e.to_y * slope);
  store(x, from + e.to_x * slope);
}

INLINE float max_lanes(Floats x) {
  float top = x[0];
  UNROLL for (int i = 1; i < kLanes; ++i) top = x[i] > top ? x[i] : top;
  return top;
}

// 0 if all the values are finite, and else NaN.
INLINE float spoilt(const float* values, std::int64_t count) {
  Floats sums[4] = {};
  std::int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    UNROLL for (int j = 0; j < 4; ++j) sums[j] += load(values + i + j * kLanes) * 0.0f;
  }
  float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
#pragma omp simd reduction(+ : sum)
  for (std::int64_t k = i; k < count; ++k) sum += values[k] * 0.0f;
  return sum;
}

// An `offset` of NaN spoils the whole prior.
void read_prior(const Program& p, const Job& job, int image, float offset) {
  constexpr float kLeast = 1e-30f;  // a smaller prior would make slow denormals in a product
  const float* logits = job.logits + image * p.state;
  float* log_prior = job.log_prior + image * p.state;
  float* prior = job.prior + image * p.state;
  for (int a = 0, first = 0; a < p.attributes; first += p.sizes[a++]) {
    const int last = first + p.sizes[a], rest = last - p.sizes[a] % kLanes;
    float top = logits[first];
    if (rest > first) {
      Floats tops = splat(top);
      for (int s = first; s < rest; s += kLanes) tops = at_least(load(logits + s), tops);
      top = max_lanes(tops);
    }
    for (int s = rest; s < last; ++s) top = logits[s] > top ? logits[s] : top;
    top += offset;

    double sum = 0;
    for (int s = first; s < rest; s += kLanes) {
      const Floats z = (load(logits + s) - top) * load(p.inverse_temperature + s);
      const Floats weight = exp_negative(z);
      store(log_prior + s, z);
      store(prior + s, weight);
      sum += sum_lanes(weight);
    }
    for (int s = rest; s < last; ++s) {
      log_prior[s] = (logits[s] - top) * p.inverse_temperature[s];
      sum += prior[s] = __builtin_expf(log_prior[s]);
    }

    const float total = float(sum), log_total = __builtin_logf(total);
    for (int s = first; s < rest; s += kLanes) {
      const Floats weight = load(prior + s);
      store(log_prior + s, load(log_prior + s) - log_total);
      store(prior + s, (weight < kLeast ? Floats{} : weight) / total);
    }
    for (int s = rest; s < last; ++s) {
      log_prior[s] -= log_total;
      prior[s] = (prior[s] < kLeast ? 0 : prior[s]) / total;
    }
  }
}

INLINE int least(int a, int b) { return a < b ? a : b; }

// One vector of the state. Under a UNet, `log_prior` includes the net that is held.
struct Cell {
  Floats x, y, log_prior, weight;
};

// Draws lie across the lanes. With few classes, a whole tile of them takes each evaluation
// together, to hide the latency of exp.
INLINE int rows_at_once(const Attribute& a) { return a.size() <= 32 ? kTileRows : kLanes; }

INLINE Floats logit(const Attribute& a, const Evaluation& e, const Cell& cell) {
  return cell.log_prior + e.evidence * a.spread * cell.y;
}

INLINE void step_cell(const Attribute& a, const Evaluation& e, Cell& cell, Floats posterior) {
  cell.weight = posterior;
  advance(e, a.to_state(posterior), &cell.x, &cell.y);
}

template <bool Wide>
INLINE void evaluate(const Attribute& a, const Evaluation& e, Cell* cells, int length) {
  Floats top = splat(-__builtin_inff()), sum{};
  for (int s = 0; s < length; ++s) top = at_least(cells[s].weight = logit(a, e, cells[s]), top);
  if (Wide) top = splat(max_lanes(top));
  for (int s = 0; s < length; ++s) sum += cells[s].weight = exp_negative(cells[s].weight - top);
  const Floats factor = 1.0f / (Wide ? splat(sum_lanes(sum)) : sum);
  for (int s = 0; s < length; ++s) step_cell(a, e, cells[s], cells[s].weight * factor);
}

// The softmax of two classes takes one exp.
INLINE void evaluate_pair(const Attribute& a, const Evaluation& e, Cell& no, Cell& yes) {
  const Floats lead = logit(a, e, yes) - logit(a, e, no);
  const Floats odds = exp_negative(lead > 0 ? -lead : lead);
  const Floats more = 1.0f / (1.0f + odds), less = odds * more;
  step_cell(a, e, no, lead > 0 ? less : more);
  step_cell(a, e, yes, lead > 0 ? more : less);
}

// One evaluation of some softmaxes, each of `length` cells. It leaves the posterior in `weight`.
template <bool Wide>
INLINE void evaluate_all(const Attribute& a, const Evaluation e, Cell* cells, Cell* end,
                         int length) {
  if (a.size() == 2) {
    for (Cell* cell = cells; cell < end; cell += 2) evaluate_pair(a, e, cell[0], cell[1]);
  } else {
    for (Cell* cell = cells; cell < end; cell += length) evaluate<Wide>(a, e, cell, length);
  }
}

// Takes up to kTileRows draws, of any images, from noise to label. Only a UNet ties the attributes
// together, so each goes through the whole solver on its own, while its state is in L1.
class AnchorSolver {
 public:
  AnchorSolver(const Program& p, const Job& job, std::int64_t first_row, int rows, float* states)
      : p_(p), job_(job), first_row_(first_row), rows_(rows) {
    cells_ = reinterpret_cast<Cell*>(states);
    int image = int(first_row / job.n), draw = int(first_row % job.n);
    for (int r = 0; r < rows; ++r) {
      noise_[r] = job.noise + image * job.noise_stride + std::int64_t(draw) * p.state;
      prior_[r] = image * p.state;
      if (++draw == job.n) draw = 0, ++image;
    }
  }

  void run() {
    for_attributes(p_, [&](const Attribute a) {
      if (a.size() >= kWideClasses) {
        for (int r = 0; r < rows_; ++r) solve<true>(a, r, 1);
      } else {
        const int span = rows_at_once(a);
        for (int r = 0; r < rows_; r += span) solve<false>(a, r, least(span, rows_ - r));
      }
    });
  }

 private:
  // From this many classes on, even one vector of draws would outgrow L1, so there the classes of a
  // single draw lie across the lanes.
  static constexpr int kWideClasses = 160;

  // Calls visit(cell, lane, row, column) for each value.
  template <bool Wide, class Visit>
  INLINE void for_values(const Attribute& a, int first, int rows, Visit visit) {
    const int size = a.size();
    if (Wide) {
      for (int s = 0; s < size; s += kLanes) {
        const int lanes = least(kLanes, size - s);
        for (int i = 0; i < lanes; ++i) visit(cells_[s / kLanes], i, first, a.first + s + i);
      }
      return;
    }
    for (int r = 0; r < rows; r += kLanes) {
      const int lanes = least(kLanes, rows - r);
      for (int s = 0; s < size; ++s) {
        Cell& cell = cells_[r / kLanes * size + s];
        for (int i = 0; i < lanes; ++i) visit(cell, i, first + r + i, a.first + s);
      }
    }
  }

  template <bool Wide>
  void solve(const Attribute a, int first, int rows) {
    const int length = Wide ? (a.size() + kLanes - 1) / kLanes : a.size();  // cells of a softmax
    Cell *const cells = cells_, *const end = cells + (rows + kLanes - 1) / kLanes * length;
    // Spare lanes are classes that are ruled out, or draws under a uniform prior.
    for (Cell* cell = end - (Wide ? 1 : length); cell < end; ++cell) {
      cell->x = cell->weight = Floats{};
      cell->log_prior = splat(Wide ? -__builtin_inff() : 0);
    }
    const float *log_prior = job_.log_prior, *prior = job_.prior;
    for_values<Wide>(a, first, rows, [&](Cell& cell, int i, int r, int s) INLINE_LAMBDA {
      at(cell.x, i) = noise_[r][s];
      at(cell.log_prior, i) = log_prior[prior_[r] + s];
      at(cell.weight, i) = prior[prior_[r] + s];
    });
    for (Cell* cell = cells; cell < end; ++cell) {
      cell->y = cell->x = p_.noise_weight * cell->x + p_.prior_weight * a.to_state(cell->weight);
    }
    const auto write = [&](Floats Cell::*field, float* to) {
      const int state = p_.state;
      to += first_row_ * state;
      for_values<Wide>(a, first, rows, [&](Cell& cell, int i, int r, int s) INLINE_LAMBDA {
        to[r * state + s] = at(cell.*field, i);
      });
    };

    for (int e = 0; e < p_.evaluations; ++e) {
      if (__atomic_load_n(job_.stop, __ATOMIC_RELAXED)) return;
      evaluate_all<Wide>(a, p_.table[e], cells, end, length);
      if (e == 0 && !p_.keeps_prior) write(&Cell::weight, job_.posterior);
    }
    write(&Cell::y, job_.draws);
  }

  INLINE static float& at(Floats& vector, int lane) {
    return reinterpret_cast<float*>(&vector)[lane];
  }

  const Program& p_;
  const Job& job_;
  const std::int64_t first_row_;
  const int rows_;
  Cell* cells_;
  const float* noise_[kTileRows];
  int prior_[kTileRows];  // where each row's image starts among the priors
};

void solve_anchor(const Program& p, const Job& job, std::int64_t first, int rows, float* states) {
  AnchorSolver(p, job, first, rows, states).run();
}

// With one evaluation and no evidence, a draw is a multiple of its noise plus one of the prior's
// mean. A narrow state's mean is repeated, so that whole vectors of several draws go at once.
void single_step(const Program& p, const Job& job, int image, float* offsets) {
  const Evaluation e = p.table[0];
  const float kept = 1 + e.to_y * e.u, on_noise = kept * p.noise_weight;
  const float on_mean = kept * p.prior_weight + e.to_y * e.v;
  const int state = p.state, period = state < 4 * kLanes && job.n > kLanes ? state * kLanes : state;
  const float* prior = job.prior + image * state;
  for_attributes(p, [&](const Attribute a) INLINE_LAMBDA {
    for (int s = a.first; s < a.last; ++s) offsets[s] = on_mean * a.to_state(prior[s]);
  });
  for (int s = 0; s < state && period > state; ++s) {
    const float offset = offsets[s];
    UNROLL for (int i = 1; i < kLanes; ++i) offsets[i * state + s] = offset;
  }
  const std::int64_t values = std::int64_t(job.n) * state;
  const float* noise = job.noise + image * job.noise_stride;
  float* draws = job.draws + image * values;
  for (std::int64_t i = 0; i < values; i += period) {
    const int count = values - i < period ? int(values - i) : period;
#pragma omp simd
    for (int s = 0; s < count; ++s) draws[i + s] = on_noise * noise[i + s] + offsets[s];
  }
}

void keep_prior(const Program& p, const Job& job, int image, float* scratch, float* mean) {
  if (p.evaluations == 1) single_step(p, job, image, scratch);
  const std::int64_t values = std::int64_t(job.n) * p.state;
  const float offset = spoilt(job.draws + image * values, values);
  const float* prior = job.prior + image * p.state;
  for (int s = 0, state = p.state; s < state; ++s) mean[s] = prior[s] + offset;
}

}  // namespace
}  // namespace fastflow
