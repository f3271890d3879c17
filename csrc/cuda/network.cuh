// One evaluation of the network, for the 64 rows of one warpgroup.
//
// Activations pass from one product to the next in registers, so no 512-wide one exists whole:
// blocks 0 and 4 run in chunks that are used at once, and block 0 runs a second time for its skip
// connection. Wherever the registers allow, a product runs while the last one's sums are activated.
#pragma once

#include <shared.cuh>

struct Gates {
  u32 rows[2][PAIRS / 2];

  DEVICE void apply(u32* gated, const u32* h) const {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) gated[i] = ptx::multiply_pairs(h[i], rows[i % 2][i / 2]);
  }
};

struct Network {
  const Job& job;
  Shared& shared;
  Tile& tile;
  const Evaluation& evaluation;
  const u32 index;  // of the evaluation
  // Of this thread's two rows. A tile may span any number of images.
  const Conditioning* const images[2] = {job.conditioning + tile.owners[held_row()].image,
                                         job.conditioning + tile.owners[held_row() + 8].image};

  DEVICE void run(float (&net)[PADDED / 2]) {
    float sums1[4 * SUMS], sums2[2 * SUMS];
    u32 h1[4 * PAIRS], gated3[4 * PAIRS];
    blocks_0_and_1(sums1);
    block_2(sums1, h1, sums2);
    block_3(sums2, h1, gated3);
    block_4_and_output(gated3, net);
  }

  DEVICE const TrunkPiece& acquire_trunk(int piece) {
    return shared.trunk.acquire(index * TRUNK_PIECES + piece);
  }
  DEVICE void release_trunk(int piece) { shared.trunk.release(index * TRUNK_PIECES + piece); }

  DEVICE void start_block_0(float (&sums)[SUMS], int piece) {
    const FirstPiece& weights = shared.first.acquire(index * FIRST_PIECES + piece);
    start_shared_product<INPUTS>(sums, &tile.io, weights);
  }
  DEVICE void release_block_0(int piece) { shared.first.release(index * FIRST_PIECES + piece); }

  DEVICE Gates load_gates(int unit) const {
    Gates gates;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u16* from = images[i % 2]->gates + unit + i / 2 * 32 + 4 * held_column();
      ptx::load_global(gates.rows[i % 2] + i / 2 * 4, reinterpret_cast<const uint4*>(from));
    }
    return gates;
  }

  // h = ReLU(sums·scale + shift), or h += that, for the chunk from `unit`.
  template <bool ADD = false>
  DEVICE void activate(u32* h, const float* sums, int unit) const {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const float4 f = evaluation.affine[unit / 2 + i / 2 * 4 + held_column() / 2];
      const u32 pair = ptx::pack_relu(sums[2 * i] * f.x + f.z, sums[2 * i + 1] * f.y + f.w);
      h[i] = ADD ? ptx::add_pairs(h[i], pair) : pair;
    }
  }

  DEVICE void blocks_0_and_1(float (&sums1)[4 * SUMS]) {
    // Block 0's chunk c is activated while block 1 is at work on the one before.
    const auto chunk = [&](int c, u32(&gated)[PAIRS], u32(&before)[PAIRS], bool first) {
      float sums[SUMS];
      start_block_0(sums, c);
      if (!first) start_product(sums1, before, acquire_trunk(TRUNK_1 + c - 1), c > 1);
      const Gates gates = load_gates(BLOCK_0 + c * CHUNK);
      first ? finish(sums) : finish<1>(sums);
      release_block_0(c);
      if (c > 1) release_trunk(TRUNK_1 + c - 2);
      activate(gated, sums, BLOCK_0 + c * CHUNK);
      gates.apply(gated, gated);
    };
    u32 even[PAIRS], odd[PAIRS];
#pragma unroll
    for (int c = 0; c < CHUNKS; c += 2) {
      chunk(c, even, odd, c == 0);
      chunk(c + 1, odd, even, false);
    }
    start_product(sums1, odd, acquire_trunk(TRUNK_2 - 1), true);
    finish(sums1);
    release_trunk(TRUNK_2 - 2);
    release_trunk(TRUNK_2 - 1);
  }

  // The first chunks of h1 wait for their skip connection in shared memory.
  DEVICE void park(const u32* h, int c) {
    if (c >= PARKED_CHUNKS) return;
#pragma unroll
    for (int i = 0; i < PAIRS; i += 4)
      tile.parked[c][i / 4][threadIdx.x % WARPGROUP] = {h[i], h[i + 1], h[i + 2], h[i + 3]};
  }

  DEVICE void unpark(u32* h, int c) const {
    if (c >= PARKED_CHUNKS) return;
#pragma unroll
    for (int i = 0; i < PAIRS; i += 4) {
      const uint4 four = tile.parked[c][i / 4][threadIdx.x % WARPGROUP];
      h[i] = four.x, h[i + 1] = four.y, h[i + 2] = four.z, h[i + 3] = four.w;
    }
  }

  DEVICE void block_2(const float* sums1, u32* h1, float (&sums2)[2 * SUMS]) {
    const u16* weights[2] = {acquire_trunk(TRUNK_2), acquire_trunk(TRUNK_2 + 1)};
    u32 gated[2][2 * PAIRS];
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const Gates gates = load_gates(BLOCK_1 + c * CHUNK);
      activate(h1 + c * PAIRS, sums1 + c * SUMS, BLOCK_1 + c * CHUNK);
      park(h1 + c * PAIRS, c);
      gates.apply(gated[c / 2] + c % 2 * PAIRS, h1 + c * PAIRS);
      if (c % 2) start_product(sums2, gated[c / 2], weights[c / 2], c > 1);
    }
    finish(sums2);
    release_trunk(TRUNK_2);
    release_trunk(TRUNK_2 + 1);
  }

  DEVICE void block_3(const float* sums2, u32* h1, u32* gated3) {
    const u16* weights[2] = {acquire_trunk(TRUNK_3), acquire_trunk(TRUNK_3 + 1)};
    u32 gated[2 * PAIRS];
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const Gates gates = load_gates(BLOCK_2 + c * CHUNK);
      activate(gated + c * PAIRS, sums2 + c * SUMS, BLOCK_2 + c * CHUNK);
      gates.apply(gated + c * PAIRS, gated + c * PAIRS);
    }
    float sums[2][SUMS];
    const auto start = [&](int c) {
      start_product(sums[c % 2], gated, weights[c / 2] + c % 2 * CHUNK * 128);
    };
    start(0);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (c < 3) start(c + 1);
      const Gates gates = load_gates(BLOCK_3 + c * CHUNK);
      c < 3 ? finish<1>(sums[c % 2]) : finish(sums[c % 2]);
      if (c % 2) release_trunk(TRUNK_3 + c / 2);
      unpark(h1 + c * PAIRS, c);
      activate<true>(h1 + c * PAIRS, sums[c % 2], BLOCK_3 + c * CHUNK);
      gates.apply(gated3 + c * PAIRS, h1 + c * PAIRS);
    }
  }

  DEVICE void block_4_and_output(u32 (&gated3)[4 * PAIRS], float (&net)[PADDED / 2]) {
    // A wide output leaves no registers for two chunks of block 4 at once, but then block 0 takes
    // long enough to hide the activation.
    constexpr bool TWO_AT_ONCE = PADDED <= 32;
    // Takes chunk c from block 4's finished sums to the output, and computes the next one's sums.
    const auto chunk = [&](int c, float(&sums4)[SUMS], float(&next)[SUMS], bool last) {
      float sums0[SUMS];
      u32 h4[PAIRS];
      start_block_0(sums0, CHUNKS + c);
      if (!TWO_AT_ONCE) activate(h4, sums4, BLOCK_4 + c * CHUNK), pin(h4);
      if (!last) start_product(next, gated3, acquire_trunk(TRUNK_4 + c + 1));
      if (TWO_AT_ONCE) activate(h4, sums4, BLOCK_4 + c * CHUNK);
      last ? finish(sums0) : finish<1>(sums0);
      release_block_0(CHUNKS + c);
      activate<true>(h4, sums0, BLOCK_0 + c * CHUNK);
      start_product(net, h4, shared.last.acquire(index * CHUNKS + c), true);
      finish(net);
      shared.last.release(index * CHUNKS + c);
      if (!last) pin(next), release_trunk(TRUNK_4 + c + 1);
    };
    float even[SUMS], odd[SUMS];
    clear(net);
    start_product(even, gated3, acquire_trunk(TRUNK_4));
    finish(even);
    release_trunk(TRUNK_4);
    // No product is in flight from one turn to the next, or ptxas would serialise them all.
#pragma unroll 1
    for (int c = 0; c < CHUNKS - 2; c += 2) {
      chunk(c, even, odd, false);
      chunk(c + 1, odd, even, false);
    }
    chunk(CHUNKS - 2, even, odd, false);
    chunk(CHUNKS - 1, odd, even, true);
  }
};
