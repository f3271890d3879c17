// The solver loop with the UNet, as one launch. Each of a block's CONSUMERS warpgroups takes 64
// draws from noise to label, and one more streams the weights.
#pragma once

#include <draw.cuh>
#include <network.cuh>

constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
// Three warpgroups start with 168 registers a thread, and the producers give most of theirs away.
constexpr int PRODUCER_REGISTERS = 24;
constexpr int CONSUMER_REGISTERS = 240;
static_assert(PRODUCER_REGISTERS + 2 * CONSUMER_REGISTERS <= 3 * 168);

DEVICE void consume(const Job& job, Shared& shared, u32 consumer) {
  Tile& tile = shared.tiles[consumer];
  const auto sync_warpgroup = [&] { ptx::sync_threads(1 + consumer, WARPGROUP); };
  const Turn turn = Turn::of(job);
  if (const u32 row = threadIdx.x % WARPGROUP; row < TILE_ROWS) {
    const u32 block = turn.batch * CLUSTER + blockIdx.x % CLUSTER;
    const u32 index = (block * CONSUMERS + consumer) * TILE_ROWS + row;
    tile.owners[row] = {index, min(index / job.n, job.images - 1)};
  }
  sync_warpgroup();
  Draw{job, tile}.start(turn.begin > 0);
#pragma unroll 1
  for (u32 e = 0; e < turn.count; ++e) {
    const Evaluation& evaluation = shared.table.acquire(e);
    Draw{job, tile}.write_input(evaluation.step);
    ptx::fence_async_proxy();
    sync_warpgroup();

    float net[PADDED / 2];
    Network{job, shared, tile, evaluation, e}.run(net);
    // The output takes the place of the input, which every warp must have finished reading.
    sync_warpgroup();
#pragma unroll
    for (int i = 0; i < PADDED / 2; ++i) {
      const u32 column = i / 4 * 8 + held_column() + i % 2;
      if (column < job.state) tile.io(held_row() + i / 2 % 2 * 8, column) = net[i];
    }
    __syncwarp();
    Draw{job, tile}.advance(evaluation, turn.begin + e == 0);
    shared.table.release(e);
  }
  if (turn.begin + turn.count < job.evaluations)
    Draw{job, tile}.pause();
  else
    Draw{job, tile}.write_result();
}

// A cluster for each turn. No batch has two turns in one launch, so none waits for another.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
    solve(const Job job) {
  Shared& shared = ptx::shared_memory<Shared>();
  if (threadIdx.x == 0) shared.init();
  ptx::sync_cluster();

  // Taken from one lane, so that the compiler knows it to be the same in all.
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  if (warp < 4) {
    if (CONSUMERS > 1) ptx::shrink_registers<PRODUCER_REGISTERS>();
    if (lane() == 0) shared.produce(job, warp);
    __syncwarp();
  } else {
    if (CONSUMERS > 1) ptx::grow_registers<CONSUMER_REGISTERS>();
    consume(job, shared, warp / 4 - 1);
  }
  // A block must outlive the copies that it sends, and the other block's arrivals at its barriers.
  ptx::sync_cluster();
}
