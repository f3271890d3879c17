// A queue of equal pieces, from global memory into the shared memory of every block of a cluster.
#pragma once

#include <tiles.cuh>

// Blocks that share each copy. Alone, they would be bound by L2 at half the tensor cores' rate.
// Larger clusters would leave multiprocessors idle, as their groups are not all multiples of four.
constexpr int CLUSTER = 2;

// Pieces are numbered from 0 for the whole launch. A RESIDENT ring has a stage for each distinct
// piece, and is filled only once.
template <class Piece, int STAGES, bool RESIDENT = false>
struct Ring {
  static constexpr u32 SHARE = sizeof(Piece) / CLUSTER;
  static_assert(SHARE % 16 == 0 && SHARE * CLUSTER == sizeof(Piece), "copies are of 16 bytes");

  alignas(128) Piece stages[STAGES];
  u64 full[STAGES], empty[STAGES];

  DEVICE void init() {
    for (int stage = 0; stage < STAGES; ++stage) {
      ptx::barrier_init(full + stage, 1);
      ptx::barrier_init(empty + stage, CLUSTER * CONSUMERS * WARPGROUP / WARP);
    }
  }

  // For one thread of each block. Sends `count` pieces, going round the `period` that `source` has.
  DEVICE void produce(const void* source, u32 period, u32 count) {
    const u32 offset = ptx::cluster_rank() * SHARE;
#pragma unroll 1
    for (u32 piece = 0, at = 0; piece < (RESIDENT ? STAGES : count); ++piece) {
      const u32 stage = piece % STAGES;
      if (piece >= STAGES) ptx::barrier_wait(empty + stage, (piece / STAGES - 1) % 2);
      ptx::barrier_arrive_expecting(full + stage, sizeof(Piece));
      ptx::multicast(reinterpret_cast<char*>(stages + stage) + offset,
                     static_cast<const char*>(source) + u64(at) * sizeof(Piece) + offset, SHARE,
                     full + stage, (1 << CLUSTER) - 1);
      at = at + 1 < period ? at + 1 : 0;
    }
  }

  // Every consumer warp acquires and releases every piece, in order.
  DEVICE const Piece& acquire(u32 piece) {
    ptx::barrier_wait(full + piece % STAGES, RESIDENT ? 0 : piece / STAGES % 2);
    __syncwarp();
    return stages[piece % STAGES];
  }

  DEVICE void release(u32 piece) {
    if (RESIDENT) return;
    __syncwarp();
    if (lane() < CLUSTER) ptx::barrier_arrive_at(empty + piece % STAGES, lane());
    __syncwarp();
  }
};
