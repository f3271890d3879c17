// The head and its solver loop. setup.py builds this file, and so pair_kernels.h, once for each
// instruction set, and names the build in ISA. fastflow/backends/reference.py defines the head.

#include "anchor.h"
#include "matmul.h"
#include "pair_kernels.h"
#include "resize_kernel.h"

namespace fastflow {
namespace {

template <class Math>
void read_features(const Program& p, const Job& job, int image, float* scratch) {
  const float* features = job.features + std::int64_t(image) * p.features;
  double sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
  for (int k = 0; k < p.features; ++k) sum += features[k];
  const double mean = sum / p.features;
#pragma omp simd reduction(+ : squares)
  for (int k = 0; k < p.features; ++k) squares += (features[k] - mean) * (features[k] - mean);
  const double factor = 1 / __builtin_sqrt(squares / p.features + kNormEps);
  for (int k = 0; k < p.features; ++k) scratch[k] = float((features[k] - mean) * factor);
  for (int k = p.features; k < p.gate.words * Math::kPerWord; ++k) scratch[k] = 0;
  Word* words = job.normalised + std::int64_t(image) * (p.gate.words + kPad);
  const auto input = [&](int, int k) { return load(scratch + k); };
  encode<Math, false, 1>(p.gate.words * Math::kPerWord, input, words, 0, job.steps + image,
                         nullptr);
}

void read_image(const Program& p, const Job& job, int image, float* scratch) {
  if (p.unet) (p.half ? read_features<Fixed16> : read_features<Float32>)(p, job, image, scratch);
  // Features that no UNet reads must still be numbers.
  const float* features = job.features + std::int64_t(image) * job.width;
  read_prior(p, job, image, p.unet ? 0 : spoilt(features, job.width));
}

// out = in * w + bias, for one panel.
template <class Math>
void project(Group in, int rows, const Matrix& w, int panel, const float* bias, float* out) {
  for_groups(rows, [&](int, int first, auto size) INLINE_LAMBDA {
    Group group = in;
    group.words += std::int64_t(first) * in.row_stride;
    group.steps += first;
    multiply<Math, false, size.value>(
        group, w, panel, nullptr, [&](int r, int j, Floats sum) INLINE_LAMBDA {
          store(out + (first + r) * w.outputs + j, bias ? sum + load(bias + j) : sum);
        });
  });
}

void condition(const Program& p, const Job& job, int first, int images, int panel) {
  const float* steps = job.steps + first;
  if (panel < kGates / kPanel) {
    const int stride = p.gate.words + kPad;
    const Word* words = job.normalised + std::int64_t(first) * stride;
    (p.half ? project<Fixed16> : project<Float32>)({words, stride, 1, steps, nullptr, p.gate.words},
                                                   images, p.gate, panel, p.gate_bias,
                                                   job.gates + first * kGates);
  } else {
    const auto* words = reinterpret_cast<const Word*>(job.prior + first * p.state);
    project<Float32>({words, p.state, 1, steps, nullptr, p.state}, images, p.from_prior,
                     panel - kGates / kPanel, nullptr, job.from_prior + first * kWidths[0]);
  }
}

// Takes up to kTileRows draws, of any images, from noise to label.
class Solver {
 public:
  Solver(const Program& p, const Job& job, std::int64_t first_row, int rows, Tile& tile,
         float* states)
      : p_(p), job_(job), rows_(rows), tile_(tile) {
    x_ = reinterpret_cast<State>(states);
    y_ = x_ + p.state + 1;
    log_prior_ = y_ + p.state + 1;
    out_ = log_prior_ + p.state + 1;
    cells_ = reinterpret_cast<Cell*>(out_ + p.state + 1);
    int image = int(first_row / job.n), position = int(first_row % job.n);
    for (int r = 0; r < rows; ++r) {
      image_[r] = image;
      draw_[r] = job.order[position];
      if (++position == job.n) position = 0, ++image;
    }
  }

  template <class Math>
  void run() {
    start();
    for (int e = 0, next; e < p_.evaluations; e = next) {
      if (__atomic_load_n(job_.stop, __ATOMIC_RELAXED)) return;
      scale_ = p_.scale + std::int64_t(e) * kUnits;
      shift_ = p_.shift + std::int64_t(e) * kUnits;
      if (e == 0 && job_.from_noise) {
        shared_first_block(p_.table[e].input_scale);
      } else {
        first_block<Math, false>(p_.table[e].input_scale);
      }
      block<Math, 1, false>(tile_.h0, tile_.h1);
      block<Math, 2, false>(tile_.h1, tile_.h2);
      block<Math, 3, true>(tile_.h2, tile_.h1);
      block<Math, 4, true>(tile_.h1, tile_.h0);
      output();
      for (next = e + 1; next < p_.evaluations && !p_.table[next].fresh;) ++next;
      p_.anchored ? follow_anchor(e, next) : step(p_.table[e]);
      if (p_.anchored && e == 0) write(out_, job_.posterior);
    }
    write(y_, job_.draws);
  }

  // Fills these rows of the job's from_noise.
  template <class Math>
  void share() {
    start();
    first_block<Math, true>(1);
  }

 private:
  // States hold the draws across the lanes, so a softmax over any classes needs no shuffle.
  using State = float (*)[kTileRows];

  void start() {
    const float *noise[kTileRows], *log_prior[kTileRows];
    for (int r = 0; r < kTileRows; ++r) {
      const int row = r < rows_ ? r : 0;  // the lanes past the last row repeat the first
      noise[r] = job_.noise + image_[row] * job_.noise_stride + std::int64_t(draw_[row]) * p_.state;
      log_prior[r] = job_.log_prior + image_[row] * p_.state;
    }
    for_attributes(p_, [&](const Attribute a) {
      for (int s = a.first; s < a.last; ++s) {
        for (int r = 0; r < rows_; r += kLanes) {
          Floats start, log_p;
          UNROLL for (int i = 0; i < kLanes; ++i) start[i] = noise[r + i][s],
                                                  log_p[i] = log_prior[r + i][s];
          start = p_.noise_weight * start + p_.prior_weight * a.to_state(exp_negative(log_p));
          store(x_[s] + r, start);
          store(y_[s] + r, start);
          store(log_prior_[s] + r, log_p);
        }
      }
    });
  }

  // Writes the state as pairs of int16s over out_, which is free until the output layer.
  void encode_state() {
    for (int r = 0; r < rows_; r += kLanes) {
      Floats length = splat(1e-30f);
      for (int s = 0; s < p_.state; ++s) length += load(y_[s] + r) * load(y_[s] + r);
      for (int i = 0; i < kLanes; ++i) length[i] = __builtin_sqrtf(length[i]);
      store(tile_.steps + r, length * (1 / kFixedNorm));
      const Floats factor = kFixedNorm / length;
      const auto fixed = [&](int s) { return Words(round_to_int(load(y_[s] + r) * factor)); };
      for (int s = 0; s < p_.state; s += 2) {
        store(out_[s / 2] + r,
              (fixed(s) & 0xffff) | (s + 1 < p_.state ? fixed(s + 1) << 16 : Words{}));
      }
    }
  }

  INLINE static Floats activate(Floats sum, float input_scale, const float* prior,
                                const float* scale, const float* shift) {
    return relu((sum * input_scale + load(prior)) * load(scale) + load(shift));
  }

  void shared_first_block(float input_scale) {
    for (int r = 0; r < rows_; ++r) {
      const float* sums = job_.from_noise + draw_[r] * kWidths[0];
      const float* prior = job_.from_prior + image_[r] * kWidths[0];
      for (int j = 0; j < kWidths[0]; j += kLanes) {
        store(tile_.h0[r] + j,
              activate(load(sums + j), input_scale, prior + j, scale_ + j, shift_ + j));
      }
    }
  }

  template <class Math, bool Share>
  void first_block(float input_scale) {
    if (Math::kPerWord == 2) encode_state();
    const float *scale = scale_, *shift = shift_, *from_prior = job_.from_prior;
    Tile& tile = tile_;
    const auto* state = reinterpret_cast<const Word*>(Math::kPerWord == 2 ? out_[0] : y_[0]);
    for (int panel = 0; panel < kWidths[0] / kPanel; ++panel) {
      for_groups(rows_, [&](int, int first, auto size) INLINE_LAMBDA {
        const float* priors[size.value];
        UNROLL for (int r = 0; r < size.value; ++r) {
          priors[r] = from_prior + image_[first + r] * kWidths[0];
        }
        const Group group = {state + first,      1,       kTileRows,
                             tile.steps + first, nullptr, p_.from_state.words};
        multiply<Math, false, size.value>(
            group, p_.from_state, panel, nullptr, [&](int r, int j, Floats sum) INLINE_LAMBDA {
              if (Share) return store(job_.from_noise + draw_[first + r] * kWidths[0] + j, sum);
              store(tile.h0[first + r] + j,
                    activate(sum, input_scale, priors[r] + j, scale + j, shift + j));
            });
      });
    }
  }

  template <class Math, int Block, int Stride>
  void gate(const float (*in)[Stride]) {
    Tile& tile = tile_;
    for_groups(rows_, [&](int group, int first, auto size) INLINE_LAMBDA {
      const float* gates[size.value];
      UNROLL for (int r = 0; r < size.value; ++r) {
        gates[r] = job_.gates + image_[first + r] * kGates + kOffsets[Block - 1];
      }
      const auto gated = [&](int r, int k)
                             INLINE_LAMBDA { return load(in[first + r] + k) * load(gates[r] + k); };
      tile.active_count[group] =
          encode<Math, true, size.value>(kWidths[Block - 1], gated, tile.words[first], 512 + kPad,
                                         tile.steps + first, tile.active[group]);
    });
  }

  template <class Math, int Block, bool Residual, int InStride, int OutStride>
  void block(const float (*in)[InStride], float (*out)[OutStride]) {
    gate<Math, Block>(in);
    const Matrix w = p_.hidden[Block - 1];
    const float *scale = scale_ + kOffsets[Block], *shift = shift_ + kOffsets[Block];
    Tile& tile = tile_;
    for (int panel = 0; panel < kWidths[Block] / kPanel; ++panel) {
      // The weights outgrow L2, so the next panel, which follows in memory, is fetched early.
      const Word* ahead = w.data + (panel + 1) * w.words * kPanel;
      const Word* enough = ahead + w.words * kPanel;
      for_groups(rows_, [&](int g, int first, auto size) INLINE_LAMBDA {
        const Group group = {tile.words[first],  512 + kPad,     1,
                             tile.steps + first, tile.active[g], tile.active_count[g]};
        multiply<Math, true, size.value>(
            group, w, panel, ahead, [&](int r, int j, Floats sum) INLINE_LAMBDA {
              const Floats h = relu(sum * load(scale + j) + load(shift + j));
              store(out[first + r] + j, Residual ? h + load(out[first + r] + j) : h);
            });
        if (ahead + 16 * group.count < enough) ahead += 16 * group.count;
      });
    }
  }

  void output() {
    // Rows past the last are cleared, since stray bits there could be slow denormals.
    for (int s = 0; s < p_.state; ++s) store(out_[s] + (rows_ - 1) / kLanes * kLanes, Floats{});
    p_.wide_out.data ? wide_output() : narrow_output();
  }

  void wide_output() {
    Tile& tile = tile_;
    for_groups(rows_, [&](int, int first, auto size) INLINE_LAMBDA {
      const auto input = [&](int r, int k) INLINE_LAMBDA { return load(tile.h0[first + r] + k); };
      const int count = encode<Fixed16, false, size.value>(kWidths[4], input, tile.words[0],
                                                           512 + kPad, tile.steps, nullptr);
      const Group group = {tile.words[0], 512 + kPad, 1, tile.steps, nullptr, count};
      for (int panel = 0; panel < p_.outputs / kPanel; ++panel) {
        float net[size.value][kPanel];
        multiply<Fixed16, false, size.value>(
            group, p_.wide_out, panel, nullptr, [&](int r, int j, Floats sum) INLINE_LAMBDA {
              store(net[r] + j % kPanel, sum + load(p_.out_bias + j));
            });
        for (int j = 0; j < kPanel; ++j) {
          float* column = out_[p_.out_columns[panel * kPanel + j]] + first;
          UNROLL for (int r = 0; r < size.value; ++r) column[r] = net[r][j];
        }
      }
    });
  }

  // The state is too narrow to fill the lanes, so here they run along the inputs.
  void narrow_output() {
    for_groups(rows_, [&](int, int first, auto size) INLINE_LAMBDA {
      for (int s = 0; s < p_.outputs; s += 2) {
        const float* weights = p_.out_weight + s * kWidths[4];
        Floats sums[size.value][2] = {};
        for (int k = 0; k < kWidths[4]; k += kLanes) {
          const Floats even = load(weights + k), odd = load(weights + kWidths[4] + k);
          UNROLL for (int r = 0; r < size.value; ++r) {
            const Floats h = load(tile_.h0[first + r] + k);
            sums[r][0] += h * even;
            sums[r][1] += h * odd;
          }
        }
        UNROLL for (int r = 0; r < size.value; ++r) {
          out_[p_.out_columns[s]][first + r] = sum_lanes(sums[r][0]) + p_.out_bias[s];
          out_[p_.out_columns[s + 1]][first + r] = sum_lanes(sums[r][1]) + p_.out_bias[s + 1];
        }
      }
    });
  }

  // The evaluations from `begin` to `end`, which all use the net in out_. While it is held, nothing
  // ties the attributes together. Evaluation 0 leaves its posterior in out_.
  void follow_anchor(int begin, int end) {
    for_attributes(p_, [&](const Attribute a) {
      for (int first = 0, span = rows_at_once(a); first < rows_; first += span) {
        const auto for_cells = [&](auto visit) INLINE_LAMBDA {
          Cell* cell = cells_;
          for (int r = first; r < least(first + span, rows_); r += kLanes) {
            for (int s = a.first; s < a.last; ++s) visit(*cell++, s, r);
          }
          return cell;
        };
        Cell* const last = for_cells([&](Cell& cell, int s, int r) INLINE_LAMBDA {
          const Floats net = s > a.first ? load(out_[s] + r) : Floats{};
          cell.x = load(x_[s] + r);
          cell.y = load(y_[s] + r);
          // net * 0 is NaN where net overflowed, which the softmax would take for certainty.
          cell.log_prior = load(log_prior_[s] + r) + net + net * 0.0f;
        });
        for (int e = begin; e < end; ++e) {
          evaluate_all<false>(a, p_.table[e], cells_, last, a.size());
          if (e == 0) for_cells([&](Cell& cell, int s, int r) { store(out_[s] + r, cell.weight); });
        }
        for_cells([&](Cell& cell, int s, int r) INLINE_LAMBDA {
          store(x_[s] + r, cell.x);
          store(y_[s] + r, cell.y);
        });
      }
    });
  }

  void step(const Evaluation e) {
    for (int s = 0; s < p_.state; ++s) {
      for (int r = 0; r < rows_; r += kLanes) advance(e, load(out_[s] + r), x_[s] + r, y_[s] + r);
    }
  }

  void write(State from, float* to) {
    for (int r = 0; r < rows_; ++r) {
      float* row = to + (std::int64_t(image_[r]) * job_.n + draw_[r]) * p_.state;
      for (int s = 0; s < p_.state; ++s) row[s] = from[s][r];
    }
  }

  const Program& p_;
  const Job& job_;
  const int rows_;
  Tile& tile_;
  State x_, y_, log_prior_, out_;
  Cell* cells_;
  const float *scale_ = nullptr, *shift_ = nullptr;
  int image_[kTileRows], draw_[kTileRows];
};

void solve(const Program& p, const Job& job, std::int64_t first, int rows, Tile& tile,
           float* states) {
  Solver solver(p, job, first, rows, tile, states);
  p.half ? solver.run<Fixed16>() : solver.run<Float32>();
}

void share(const Program& p, const Job& job, std::int64_t first, int rows, Tile& tile,
           float* states) {
  Solver solver(p, job, first, rows, tile, states);
  p.half ? solver.share<Fixed16>() : solver.share<Float32>();
}

}  // namespace

#define QUOTE(text) #text
#define NAME(isa) QUOTE(isa)
extern const Kernels ISA = {
    NAME(ISA),    kLanes,     kPanel,   read_image, condition, share,  solve,
    solve_anchor, keep_prior, add_dots, nearest,    beta,      resize,
};

}  // namespace fastflow
