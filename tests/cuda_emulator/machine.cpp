// Threads are fibres. Warps take turns at random, a copy lands some time after it is sent, and a
// product runs only when it is waited for, so that a missing wait gives a wrong result or a fault.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <vector>

namespace machine {
namespace {

constexpr u32 STACK_BYTES = 64 * 1024;
// A block's shared addresses start after the kilobyte that CUDA reserves, and carry its rank.
constexpr u32 SHARED_START = 1024;
constexpr u32 RANK_SHIFT = 24;

struct Rendezvous {
  u32 arrived = 0, round = 0;
};

struct Barrier {
  int expected, pending, bytes = 0;
  u32 phase = 0;
};

// What is known of four bytes of shared memory.
struct Word {
  bool written = false, incoming = false;
  bool unfenced = false;  // stored by a thread that has not fenced the async proxy since
  u32 products = 0;       // unfinished ones that read it
};

struct Block {
  Index index;
  u32 rank, running;
  std::unique_ptr<char, decltype(&free)> shared{nullptr, free};
  std::vector<Word> words;
  std::map<u32, Barrier> barriers;
  Rendezvous named[16];
};

// One wgmma, for the 16 rows of one warp.
struct Product {
  u32 n, group;
  u64 a, b;
  bool add;
  float* d[32];
  const u32* a_registers[32];
  u32 a_values[32][4];
};

struct Warp {
  Rendezvous lanes;
  u32 shuffled[32];
  std::deque<Product> products;
  u32 finished = 0;
};

struct Thread {
  Block* block;
  Warp* warp;
  u32 index;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  jmp_buf resume;
  bool started = false, done = false, mma_fenced = false;
  // It sleeps while `*watched` is `seen`.
  const u32* watched = nullptr;
  u32 seen = 0;
  u32 issued = 0, groups = 0;
  std::vector<Word*> unfenced;
};

struct Copy {
  Block *sender, *receiver;
  u32 to, bytes;
  const void* from;
  Barrier* barrier;
};

Launch launch;
void (*kernel)();
std::vector<Block> blocks;
std::vector<Copy> copies;
Rendezvous whole_cluster;
Thread* self;
jmp_buf scheduler;
const char* fault;

// Threads

void require(bool condition, const char* otherwise) {
  if (condition) return;
  fault = otherwise;
  _longjmp(scheduler, 1);
}

void sleep_on(const u32& counter) {
  self->watched = &counter, self->seen = counter;
  if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
  self->watched = nullptr;
}

// True for the last thread to come, which goes on before the others.
bool meet(Rendezvous& at, u32 threads) {
  if (++at.arrived < threads) return sleep_on(at.round), false;
  at.arrived = 0, ++at.round;
  return true;
}

void thread_main() {
  kernel();
  require(self->issued == self->warp->finished, "a thread exits with a product unfinished");
  self->done = true;
  if (--self->block->running == 0)
    for (const Copy& copy : copies)
      require(copy.sender != self->block && copy.receiver != self->block,
              "a block exits with a copy in flight");
  _longjmp(scheduler, 1);
}

// Runs a thread until it sleeps. swapcontext would make a system call each time.
bool step(Thread& thread) {
  if (fault || thread.done || (thread.watched && *thread.watched == thread.seen)) return false;
  self = &thread;
  if (_setjmp(scheduler)) return true;
  if (self->started) _longjmp(self->resume, 1);
  self->started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {self->stack.get(), 0, STACK_BYTES};
  makecontext(&context, thread_main, 0);
  return setcontext(&context);
}

// Memory

bool inside(const void* pointer, u64 bytes, const char* begin, const char* end) {
  return pointer >= begin && static_cast<const char*>(pointer) + bytes <= end;
}

bool is_global(const void* pointer, u64 bytes) {
  return std::any_of(launch.global, launch.global + launch.spans,
                     [&](Span span) { return inside(pointer, bytes, span.begin, span.end); });
}

bool is_shared(const void* pointer, u64 bytes) {
  const char* base = self->block->shared.get();
  return inside(pointer, bytes, base, base + launch.shared_bytes);
}

u32 shared_offset(const void* pointer, u64 bytes, u32 alignment) {
  require(is_shared(pointer, bytes), "out of bounds of shared memory");
  const u32 offset = static_cast<const char*>(pointer) - self->block->shared.get();
  require(offset % alignment == 0, "misaligned in shared memory");
  return offset;
}

void check_read(const Word& word) {
  require(!word.incoming, "shared memory is read while a copy writes it");
  require(word.written, "shared memory is read before it is written");
}

void check_write(const Word& word) {
  require(!word.incoming, "shared memory is written while a copy writes it");
  require(!word.products, "shared memory is written while a product reads it");
}

void access(const void* pointer, u64 bytes, u32 alignment, bool write) {
  if (inside(pointer, bytes, self->stack.get(), self->stack.get() + STACK_BYTES)) return;
  require(reinterpret_cast<u64>(pointer) % alignment == 0, "a misaligned load or store");
  if (!is_shared(pointer, bytes))
    return require(is_global(pointer, bytes), "a load or store is out of bounds");
  const u32 offset = shared_offset(pointer, bytes, alignment);
  for (u32 at = offset; at < offset + bytes; at += 4) {
    Word& word = self->block->words[at / 4];
    if (!write) {
      check_read(word);
      continue;
    }
    check_write(word);
    word.written = word.unfenced = true;
    self->unfenced.push_back(&word);
  }
}

// mbarriers

Barrier& barrier_of(u32 rank, const u64* pointer) {
  require(rank < blocks.size() && blocks[rank].running, "the other block is not there");
  const auto found = blocks[rank].barriers.find(shared_offset(pointer, 8, 8));
  require(found != blocks[rank].barriers.end(), "a barrier is used before it is initialised");
  return found->second;
}

void settle(Barrier& barrier) {
  if (barrier.pending == 0 && barrier.bytes == 0)
    barrier.pending = barrier.expected, ++barrier.phase;
}

void arrive(Barrier& barrier) {
  require(barrier.pending-- > 0, "too many arrivals at a barrier");
  settle(barrier);
}

void land(u32 which) {
  const Copy copy = copies[which];
  copies.erase(copies.begin() + which);
  std::memcpy(copy.receiver->shared.get() + copy.to, copy.from, copy.bytes);
  for (u32 at = copy.to; at < copy.to + copy.bytes; at += 4)
    copy.receiver->words[at / 4] = {.written = true};
  copy.barrier->bytes -= copy.bytes;
  settle(*copy.barrier);
}

// wgmma

float half(u32 pair, u32 which) { return __builtin_bit_cast(_Float16, u16(pair >> 16 * which)); }

// Visits each word of a K-major operand without swizzle. A core matrix is 8 rows of
// 16 bytes. The leading offset leads to the next along K, and the stride to the next 8 rows.
template <class Visit>
void for_operand(u64 descriptor, u32 rows, Visit visit) {
  require((descriptor & ~0x3fff'3fff'3fffull) == 0, "a descriptor has swizzle or reserved bits");
  const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) << 4; };
  const u32 start = field(0) - SHARED_START, leading = field(16), stride = field(32);
  for (u32 row = 0; row < rows; ++row)
    for (u32 k = 0; k < 16; k += 2) {
      const u32 offset = start + row / 8 * stride + row % 8 * 16 + k / 8 * leading + k % 8 * 2;
      require(offset < launch.shared_bytes, "an operand is out of bounds of shared memory");
      visit(row, k, offset);
    }
}

// Where a warp's value number `value` of `lane` lies in its 16 rows, of a or of d.
Index fragment(u32 lane, u32 value) {
  return {lane / 4 + value / 2 % 2 * 8, lane % 4 * 2 + value % 2 + value / 4 * 8};
}

void execute(const Product& p) {
  static float a[64][16], b[16][256], d[16][256];
  const auto take = [](u32 offset, float& low, float& high) {
    --self->block->words[offset / 4].products;
    u32 pair;
    std::memcpy(&pair, self->block->shared.get() + offset, 4);
    low = half(pair, 0), high = half(pair, 1);
  };
  for_operand(p.b, p.n, [&](u32 n, u32 k, u32 at) { take(at, b[k][n], b[k + 1][n]); });
  // The manual does not promise that a warp reads only its own rows.
  if (!p.a_registers[0])
    for_operand(p.a, 64, [&](u32 m, u32 k, u32 at) { take(at, a[m][k], a[m][k + 1]); });
  const u32 first_row = self->index / 32 % 4 * 16;
  for (u32 lane = 0; lane < 32 && p.a_registers[0]; ++lane) {
    require(!std::memcmp(p.a_registers[lane], p.a_values[lane], 16),
            "registers are written while a product reads them");
    for (u32 value = 0; value < 8; ++value) {
      const auto [m, k] = fragment(lane, value);
      a[first_row + m][k] = half(p.a_values[lane][value / 2], value % 2);
    }
  }
  for (u32 m = 0; m < 16; ++m) {
    std::fill_n(d[m], p.n, 0.f);
    for (u32 k = 0; k < 16; ++k)
      for (u32 n = 0; n < p.n; ++n) d[m][n] += a[first_row + m][k] * b[k][n];
  }
  for (u32 lane = 0; lane < 32; ++lane)
    for (u32 value = 0; value < p.n / 2; ++value) {
      const auto [m, n] = fragment(lane, value);
      p.d[lane][value] = d[m][n] + (p.add ? p.d[lane][value] : 0);
    }
}

// Scheduling

void run_cluster(Index first, u32 size, std::mt19937& random) {
  blocks = std::vector<Block>(size);
  std::vector<Warp> warps(size * launch.threads / 32);
  std::vector<Thread> threads(size * launch.threads);
  for (u32 rank = 0; rank < size; ++rank) {
    Block& block = blocks[rank];
    block.index = {first.x + rank, first.y}, block.rank = rank, block.running = launch.threads;
    block.shared.reset(static_cast<char*>(aligned_alloc(1024, launch.shared_bytes)));
    block.words.resize(launch.shared_bytes / 4);
  }
  for (u32 t = 0; t < threads.size(); ++t) {
    threads[t].block = &blocks[t / launch.threads], threads[t].warp = &warps[t / 32];
    threads[t].index = t % launch.threads;
  }
  copies.clear(), whole_cluster = {};

  // A warp runs as far as it can, its lanes in an order that changes.
  const auto run_warp = [&](u32 warp) {
    for (bool any = false;; any = true) {
      bool moved = false;
      const u32 flip = random() % 32;
      for (u32 lane = 0; lane < 32; ++lane) moved |= step(threads[32 * warp + (lane ^ flip)]);
      if (!moved) return any;
    }
  };
  while (!fault) {
    bool moved = false;
    for (u32 i = 0, from = random() % warps.size(); i < warps.size() && !moved; ++i)
      moved = run_warp((from + i) % warps.size());
    if (!moved && copies.empty()) break;
    if (!copies.empty() && (!moved || random() % 4 == 0)) land(random() % copies.size());
  }
  for (const Block& block : blocks)
    if (!fault && block.running) fault = "deadlock";
}

}  // namespace

const char* run(const Launch& given, u32 cluster, void (*function)()) {
  launch = given, kernel = function, fault = nullptr;
  if (launch.grid_x % cluster) return "the grid is not a whole number of clusters";
  if (launch.shared_bytes > 227 * 1024) return "more shared memory than a block can have";
  std::mt19937 random(launch.seed);
  for (u32 y = 0; y < launch.grid_y; ++y)
    for (u32 x = 0; x < launch.grid_x && !fault; x += cluster) run_cluster({x, y}, cluster, random);
  return fault;
}

Index thread_index() { return {self->index, 0}; }
Index block_index() { return self->block->index; }
void* shared_base() { return self->block->shared.get(); }
void sync_warp() { meet(self->warp->lanes, 32); }

u32 shuffle(u32 value, u32 lane) {
  self->warp->shuffled[self->index % 32] = value;
  sync_warp();
  value = self->warp->shuffled[lane];
  sync_warp();
  return value;
}

void mma(float* d, u32 n, const u32* a_registers, u64 a, u64 b, bool add) {
  require(self->mma_fenced, "a product starts without a fence");
  Warp& warp = *self->warp;
  const u32 place = self->issued++ - warp.finished, lane = self->index % 32;
  if (place == warp.products.size()) {
    warp.products.push_back({n, self->groups, a, b, add});
    const auto hold = [](u32, u32, u32 offset) {
      Word& word = self->block->words[offset / 4];
      check_read(word);
      require(!word.unfenced, "a product reads a store that was not fenced for the async proxy");
      ++word.products;
    };
    for_operand(b, n, hold);
    if (!a_registers) for_operand(a, 64, hold);
  }
  Product& p = warp.products[place];
  require(p.n == n && p.a == a && p.b == b && p.add == add, "lanes disagree about a product");
  p.d[lane] = d, p.a_registers[lane] = a_registers;
  if (a_registers) std::memcpy(p.a_values[lane], a_registers, 16);
}

void mma_wait(u32 pending) {
  Warp& warp = *self->warp;
  if (!meet(warp.lanes, 32)) return;
  while (!warp.products.empty() && warp.products[0].group + pending < self->groups) {
    ++warp.finished;
    execute(warp.products[0]);
    warp.products.pop_front();
  }
}

namespace instructions {

void mma_fence() { self->mma_fenced = true; }
void mma_commit() { ++self->groups, self->mma_fenced = false; }

u32 cluster_rank() { return self->block->rank; }
void sync_cluster() { meet(whole_cluster, blocks.size() * launch.threads); }
void sync_threads(u32 barrier, u32 threads) { meet(self->block->named[barrier], threads); }

u32 shared_address(const void* pointer) {
  return (cluster_rank() << RANK_SHIFT) + SHARED_START + shared_offset(pointer, 1, 1);
}

void load_global(u32* to, const void* from) {
  access(from, 16, 16, false);
  std::memcpy(to, from, 16);
}

void fence_async_proxy() {
  for (Word* word : self->unfenced) word->unfenced = false;
  self->unfenced.clear();
}

void multicast(void* to, const void* from, u32 bytes, u64* barrier, u16 mask) {
  require(bytes % 16 == 0 && reinterpret_cast<u64>(from) % 16 == 0, "a misaligned copy");
  require(is_global(from, bytes), "a copy's source is out of bounds");
  const u32 offset = shared_offset(to, bytes, 16);
  for (u32 rank = 0; rank < 16; ++rank) {
    if (!(mask >> rank & 1)) continue;
    Barrier& counted = barrier_of(rank, barrier);
    for (u32 at = offset; at < offset + bytes; at += 4) {
      check_write(blocks[rank].words[at / 4]);
      blocks[rank].words[at / 4].incoming = true;
    }
    copies.push_back({self->block, &blocks[rank], offset, bytes, from, &counted});
  }
}

void barrier_init(u64* barrier, u32 arrivals) {
  self->block->barriers[shared_offset(barrier, 8, 8)] = {int(arrivals), int(arrivals)};
}

void barrier_arrive_expecting(u64* pointer, u32 bytes) {
  Barrier& barrier = barrier_of(cluster_rank(), pointer);
  barrier.bytes += bytes;
  arrive(barrier);
}

void barrier_arrive_at(u64* barrier, u32 rank) { arrive(barrier_of(rank, barrier)); }

void barrier_wait(u64* pointer, u32 parity) {
  const Barrier& barrier = barrier_of(cluster_rank(), pointer);
  while (barrier.phase % 2 == parity) sleep_on(barrier.phase);
}

u32 pack(float low, float high) {
  const auto bits = [](float x) { return u32(__builtin_bit_cast(u16, _Float16(x))); };
  return bits(low) | bits(high) << 16;
}
u32 pack_relu(float low, float high) { return pack(low < 0 ? 0 : low, high < 0 ? 0 : high); }
u32 add_pairs(u32 a, u32 b) { return pack(half(a, 0) + half(b, 0), half(a, 1) + half(b, 1)); }
u32 multiply_pairs(u32 a, u32 b) { return pack(half(a, 0) * half(b, 0), half(a, 1) * half(b, 1)); }

}  // namespace instructions

// With -fsanitize=thread the compiler calls these before each of the kernel's loads and stores.
// The sanitizer's own library is not linked.
#define CHECK_ACCESSES(BYTES)                                             \
  void __tsan_read##BYTES(void* at) { access(at, BYTES, BYTES, false); } \
  void __tsan_write##BYTES(void* at) { access(at, BYTES, BYTES, true); }
extern "C" {
CHECK_ACCESSES(1) CHECK_ACCESSES(2) CHECK_ACCESSES(4) CHECK_ACCESSES(8) CHECK_ACCESSES(16)
void __tsan_read_range(void* at, u64 bytes) { access(at, bytes, 1, false); }
void __tsan_write_range(void* at, u64 bytes) { access(at, bytes, 1, true); }
void __tsan_init() {}
}

}  // namespace machine
