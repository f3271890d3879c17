// One wrapper for each PTX instruction in use. tests/cuda_emulator/ptx.cuh has the same interface.
#pragma once

#define DEVICE __device__ __forceinline__

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

namespace ptx {

// Memory

template <class Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Not `ld.global.nc`, which ptxas would move across barriers and so keep in registers for longer.
DEVICE void load_global(u32* to, const uint4* from) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

// Copies to the same place in every block of `blocks`, a mask, and counts on each one's barrier.
DEVICE void multicast(void* to, const void* from, u32 bytes, u64* barrier, u16 blocks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "h"(blocks)
      : "memory");
}

// Shows this thread's stores to wgmma, which reads shared memory through the async proxy.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Synchronisation

DEVICE void sync_threads(u32 barrier, u32 threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
}

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE void barrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void barrier_arrive_expecting(u64* barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Arrives at the same barrier of the cluster's block `rank`.
DEVICE void barrier_arrive_at(u64* barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(barrier)),
      "r"(rank)
      : "memory");
}

// Waits until the phase of this parity is over. No wait is longer than an evaluation, so after
// 8·2³² cycles, about 17 s, it ends the launch with an error and frees the GPU.
DEVICE void barrier_wait(u64* barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred over, late;\n"
      ".reg .s32 since, waited;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@over bra done;\n"
      "mov.u32 since, %%clock_hi;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@over bra done;\n"
      "mov.u32 waited, %%clock_hi;\n"
      "sub.s32 waited, waited, since;\n"
      "setp.gt.s32 late, waited, 8;\n"
      "@!late bra again;\n"
      "trap;\n"
      "done: }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Pairs of float16. Nothing saturates: an overflow becomes infinity, and a NaN stays one.

DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack_relu(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 add_pairs(u32 a, u32 b) {
  u32 pair;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

DEVICE u32 multiply_pairs(u32 a, u32 b) {
  u32 pair;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// wgmma

DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler takes wgmma for synchronous. This keeps it from moving arithmetic on a register
// across the fence before a wgmma or the wait after it.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

#define NAMES_4 "%0,%1,%2,%3"
#define NAMES_8 NAMES_4 ",%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19" TEN(2) ",%30,%31"
#define NAMES_64 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39" TEN(4) TEN(5) ",%60,%61,%62,%63"
#define NAMES_128                                                     \
  NAMES_64 ",%64,%65,%66,%67,%68,%69" TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
           ",%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)

// d[64, N] = a[64, 16]·b[N, 16]ᵀ, added to d if `add`. `b` is a descriptor and `a` four registers.
// The last immediates leave both signs alone and take b as K-major.
#define DEFINE_MMA(N, SUMS, A_AND_B, ADD)                                                     \
  DEVICE void mma(float (&d)[SUMS], const u32* a, u64 b, bool add) {                          \
    asm volatile("{ .reg .pred p;\n setp.ne.b32 p, " ADD ", 0;\n"                             \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" NAMES_##SUMS "}, " \
                 A_AND_B ", p, 1, 1, 0; }"                                                    \
                 : SUMS_##SUMS(0)                                                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(add)));        \
  }
DEFINE_MMA(8, 4, "{%4,%5,%6,%7}, %8", "%9")
DEFINE_MMA(16, 8, "{%8,%9,%10,%11}, %12", "%13")
DEFINE_MMA(32, 16, "{%16,%17,%18,%19}, %20", "%21")
DEFINE_MMA(64, 32, "{%32,%33,%34,%35}, %36", "%37")
DEFINE_MMA(128, 64, "{%64,%65,%66,%67}, %68", "%69")
DEFINE_MMA(256, 128, "{%128,%129,%130,%131}, %132", "%133")

// The same for N = 64, with `a` a descriptor too.
DEVICE void mma(float (&d)[32], u64 a, u64 b, bool add) {
  asm volatile(
      "{ .reg .pred p;\n setp.ne.b32 p, %34, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" NAMES_32
      "}, %32, %33, p, 1, 1, 0, 0; }"
      : SUMS_32(0)
      : "l"(a), "l"(b), "r"(u32(add)));
}

}  // namespace ptx
