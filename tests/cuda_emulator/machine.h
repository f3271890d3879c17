// A model of one cluster of a Hopper GPU, as the kernels see it.
#pragma once

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

namespace machine {

struct Index {
  u32 x, y;
};

struct Span {
  const char *begin, *end;
};

struct Launch {
  u32 grid_x, grid_y, threads, shared_bytes;
  u32 seed;  // of the order in which warps run and copies land
  u32 spans;
  const Span* global;  // all the global memory there is
};

// Runs every thread of the grid. Returns null, or the first rule that the kernel broke.
const char* run(const Launch& launch, u32 cluster, void (*kernel)());

Index thread_index();
Index block_index();
void* shared_base();
void sync_warp();
u32 shuffle(u32 value, u32 lane);
void mma(float* d, u32 n, const u32* a_registers, u64 a, u64 b, bool add);
void mma_wait(u32 pending);

namespace instructions {

u32 shared_address(const void* pointer);
void load_global(u32* to, const void* from);
void multicast(void* to, const void* from, u32 bytes, u64* barrier, u16 blocks);
void fence_async_proxy();
void sync_threads(u32 barrier, u32 threads);
void sync_cluster();
u32 cluster_rank();
void barrier_init(u64* barrier, u32 arrivals);
inline void fence_barrier_init() {}
void barrier_arrive_expecting(u64* barrier, u32 bytes);
void barrier_arrive_at(u64* barrier, u32 rank);
void barrier_wait(u64* barrier, u32 parity);
u32 pack(float low, float high);
u32 pack_relu(float low, float high);
u32 add_pairs(u32 a, u32 b);
u32 multiply_pairs(u32 a, u32 b);
void mma_fence();
void mma_commit();

}  // namespace instructions
}  // namespace machine
