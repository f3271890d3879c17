// The shared memory of `solve`, and the producers that keep it filled.
#pragma once

#include <job.cuh>
#include <ring.cuh>

constexpr int SHARED_BYTES = 227 * 1024;  // the most that a block can have

// Units at a time: the narrowest wgmma that runs at the full rate. Its 32 sums for each thread fit
// beside the 128 of block 1.
constexpr int CHUNK = 64;
constexpr int CHUNKS = 512 / CHUNK;  // of blocks 0 and 4
// What a thread holds of a chunk.
constexpr int SUMS = CHUNK / 2;
constexpr int PAIRS = CHUNK / 4;
// Of h1's four. Parking none spills registers, and parking more costs the trunk a stage.
constexpr int PARKED_CHUNKS = 2;

// Block 0 reads each column of the state beside its prior.
constexpr int INPUTS = 2 * PADDED;

using FirstPiece = u16[CHUNK * INPUTS];  // [64 units, inputs]
using LastPiece = u16[PADDED * CHUNK];   // [state, 64 units]
// A chunk of block 1's inputs or of block 4's units, or half of block 2 or 3.
using TrunkPiece = u16[256 * CHUNK];

// The pieces of one evaluation, and where each block starts among the trunk's.
constexpr int FIRST_PIECES = 2 * CHUNKS;  // block 0 runs twice
constexpr int TRUNK_1 = 0, TRUNK_2 = 8, TRUNK_3 = 10, TRUNK_4 = 12, TRUNK_PIECES = 20;

// A 32-bit value for each row and column, laid out like a float16 matrix [64, INPUTS].
struct Cells {
  alignas(128) float values[PADDED / 4][TILE_ROWS][4];
  DEVICE float& operator()(u32 row, u32 column) { return values[column / 4][row][column % 4]; }
};

// Whose draw a row is. Rows beyond the last draw have its image.
struct Owner {
  u32 index;  // among all images' draws
  u32 image;
};

// This cluster's turn: its batch, and the evaluations that it runs.
struct Turn {
  u32 batch, begin, count;

  DEVICE static Turn of(const Job& job) {
    const Turns& turns = job.turns;
    const u32 turn = turns.first + blockIdx.x / CLUSTER, round = turn / turns.batches;
    const u32 begin = round * turns.length;
    return {turns.first_batch + turn % turns.batches, begin,
            min(turns.length, job.evaluations - begin)};
  }
};

struct Tile {
  Cells y;
  Cells io;  // the network's input as float16 pairs, and then its output
  uint4 parked[PARKED_CHUNKS][PAIRS / 4][WARPGROUP];
  Owner owners[TILE_ROWS];  // no register is free for these while the network runs
};

// The narrowest state leaves room for its outer layers whole, and the widest for a piece of each.
constexpr bool OUTER_RESIDENT = PADDED == 8;
constexpr int SMALL_STAGES = PADDED <= 64 ? 2 : 1;
constexpr int OUTER_STAGES = OUTER_RESIDENT ? CHUNKS : SMALL_STAGES;

struct AllButTrunk {
  Tile tiles[CONSUMERS];
  Ring<FirstPiece, OUTER_STAGES, OUTER_RESIDENT> first;
  Ring<LastPiece, OUTER_STAGES, OUTER_RESIDENT> last;
  Ring<Evaluation, SMALL_STAGES> table;
};

// The trunk takes what is left, less 128 bytes for its barriers.
constexpr int TRUNK_STAGES =
    (SHARED_BYTES - int(sizeof(AllButTrunk)) - 128) / int(sizeof(TrunkPiece));
static_assert(TRUNK_STAGES >= 2, "a consumer holds two pieces of the trunk at once");

struct Shared : AllButTrunk {
  Ring<TrunkPiece, TRUNK_STAGES> trunk;

  DEVICE void init() {
    first.init();
    last.init();
    table.init();
    trunk.init();
    ptx::fence_barrier_init();
  }

  // Each ring has a warp of its own, so that a full one never holds up another.
  DEVICE void produce(const Job& job, u32 warp) {
    const auto [_, begin, count] = Turn::of(job);
    if (warp == 0) trunk.produce(job.trunk, TRUNK_PIECES, count * TRUNK_PIECES);
    if (warp == 1) first.produce(job.first, CHUNKS, count * FIRST_PIECES);
    if (warp == 2) last.produce(job.last, CHUNKS, count * CHUNKS);
    if (warp == 3) table.produce(job.table + begin, count, count);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
