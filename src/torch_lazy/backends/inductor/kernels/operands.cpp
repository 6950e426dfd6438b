// How our own kernels are called. `library.py` joins these files into one.

#include <torch/csrc/inductor/cpp_prefix.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>

using Vector = at::vec::Vectorized<float>;
using Index = int64_t;

constexpr Index LANES = Vector::size(), LINE = 16;

constexpr Index parts_of(Index size, Index part) { return (size + part - 1) / part; }
constexpr Index rounded_up(Index size, Index unit) { return parts_of(size, unit) * unit; }

struct Matrix {
  float* data;
  Index row_step, column_step;

  float* at(Index row, Index column) const { return data + row * row_step + column * column_step; }
  Matrix from(Index row, Index column) const {
    return {data ? at(row, column) : nullptr, row_step, column_step};
  }
  Matrix transposed() const { return {data, column_step, row_step}; }
};

// Its last dimensions are a tensor's. One of size 1 has the step 0. An absent one has no data.
struct Operand {
  float* data;
  Index size[4], step[4];
  c10::ScalarType type;  // Unless it is Float, `data` is to be cast.

  Index rows() const { return size[2]; }
  Index columns() const { return size[3]; }
  Matrix matrix(Index i = 0, Index j = 0) const {
    return {data ? data + i * step[0] + j * step[1] : nullptr, step[2], step[3]};
  }
  // For an operand that is not broadcast, where a single column may as well count as adjacent.
  Matrix whole(Index i = 0, Index j = 0) const {
    Matrix x = matrix(i, j);
    return {x.data, x.row_step, columns() == 1 ? 1 : x.column_step};
  }
};

// The operands start with the result. It gives whether there was enough memory.
#define KERNEL(name) \
  extern "C" bool name(Index threads, const Operand* operands, const double* numbers)

// Waking the threads costs about as much as this many multiplications.
constexpr Index MIN_PARALLEL = 1 << 15;

// Calls `work(task, scratch)`, where each thread has that many floats of scratch. All threads take
// part or only one, since OpenMP ends those that a team leaves out.
template <class Work>
static bool for_each_task(Index threads, Index tasks, Index floats, Work work) {
  constexpr Index KEPT = 1 << 20;
  thread_local std::unique_ptr<float, decltype(&std::free)> memory(nullptr, std::free);
  thread_local Index capacity = 0;
  threads = tasks > 1 ? threads : 1, floats = rounded_up(floats, LINE);
  if (capacity < threads * floats) {
    memory.reset();
    memory.reset(static_cast<float*>(std::aligned_alloc(64, threads * floats * sizeof(float))));
    capacity = memory ? threads * floats : 0;
    if (!memory) return false;
  }
  float* scratch = memory.get();
  if (threads == 1) {
    for (Index task = 0; task < tasks; task++) work(task, scratch);
  } else {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (Index task = 0; task < tasks; task++) work(task, scratch + omp_get_thread_num() * floats);
  }
  if (floats > KEPT) memory.reset(), capacity = 0;
  return true;
}
