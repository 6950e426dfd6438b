// A float32 matrix product for AVX2, blocked for the caches as Goto and van de Geijn describe.
// PyTorch's libraries are tuned for Intel's processors; products.py takes this where it is faster.

#include <torch/csrc/inductor/cpp_prefix.h>
#include <algorithm>
#include <cstring>
#include <memory>

using Vector = at::vec::Vectorized<float>;
using Index = int64_t;

// A tile of the result stays in registers, a panel of `b` in L1, and a block of `a` in L2.
constexpr Index LANES = 8, TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES;
constexpr Index DEPTH = 256, BLOCK_ROWS = 22 * TILE_ROWS, BLOCK_COLUMNS = 32 * TILE_COLUMNS;
// Rows or panels that are a power of two apart would compete for one set of the cache.
constexpr Index PITCH = DEPTH + 16;

struct Matrix {
  float* data;
  Index row_step, column_step;  // One of them is 1.
  float* at(Index row, Index column) const { return data + row * row_step + column * column_step; }
  Matrix from(Index row, Index column) const {
    return {data ? at(row, column) : nullptr, row_step, column_step};
  }
};

struct alignas(64) Packed {
  float a[BLOCK_ROWS * PITCH], b[BLOCK_COLUMNS * PITCH];
};

// c = start + a @ b for one tile, where `start` may have no data.
template <Index ROW_STEP, Index DEPTH_STEP>
static void tile(Index depth, const float* a, const float* b, Matrix start, Matrix c) {
  Vector sums[2 * TILE_ROWS];
#pragma GCC unroll 12
  for (int i = 0; i < 2 * TILE_ROWS; i++) {
    sums[i] = Vector(0.f);
    __builtin_prefetch(c.data + i / 2 * c.row_step + i % 2 * (TILE_COLUMNS - 1));
  }
#pragma GCC unroll 4
  for (Index k = 0; k < depth; k++, a += DEPTH_STEP, b += TILE_COLUMNS) {
#pragma GCC unroll 12
    for (int i = 0; i < 2 * TILE_ROWS; i++)
      sums[i] = fmadd(Vector(a[i / 2 * ROW_STEP]), Vector::loadu(b + i % 2 * LANES), sums[i]);
  }
#pragma GCC unroll 12
  for (int i = 0; i < 2 * TILE_ROWS; i++) {
    if (start.data) sums[i] += Vector::loadu(start.data + i / 2 * start.row_step + i % 2 * LANES);
    sums[i].store(c.data + i / 2 * c.row_step + i % 2 * LANES);
  }
}

// A tile's rows keep the order that they have in `a`, which needs no transposing.
static void pack_a(Matrix a, Index rows, Index depth, float* packed) {
  Index whole = rows - rows % TILE_ROWS;
  if (whole < rows) std::fill_n(packed + whole * PITCH, TILE_ROWS * PITCH, 0.f);
  if (a.column_step == 1) {
    for (Index i = 0; i < rows; i++) std::copy_n(a.at(i, 0), depth, packed + i * PITCH);
    return;
  }
  for (Index k = 0; k < depth; k++, packed += TILE_ROWS) {
    for (Index i = 0; i < whole; i += TILE_ROWS)
      std::memcpy(packed + i * PITCH, a.at(0, k) + i, TILE_ROWS * sizeof(float));
    for (Index i = whole; i < rows; i++) packed[whole * PITCH + i - whole] = *a.at(i, k);
  }
}

// Panels that are one tile wide, each stored row by row.
static void pack_b(Matrix b, Index depth, Index columns, float* packed) {
  auto place = [=](Index k, Index j) {
    return packed + (j - j % TILE_COLUMNS) * PITCH + k * TILE_COLUMNS + j % TILE_COLUMNS;
  };
  Index whole = columns - columns % TILE_COLUMNS, deep = depth;
  if (b.column_step == 1) {
    for (Index k = 0; k < depth; k++)
      for (Index j = 0; j < whole; j += TILE_COLUMNS) {
        __builtin_prefetch(b.at(k + 8, 0) + j, 0, 2);
        std::memcpy(place(k, j), b.at(k, 0) + j, TILE_COLUMNS * sizeof(float));
      }
  } else {
    deep -= depth % LANES;
    for (Index j = 0; j < whole; j += LANES)
      for (Index k = 0; k < deep; k += LANES)
        at::vec::transpose_mxn<float, 8, 8>(b.at(k, j), b.column_step, place(k, j), TILE_COLUMNS);
  }
  if (whole < columns) std::fill_n(place(0, whole), depth * TILE_COLUMNS, 0.f);
  for (Index j = 0; j < columns; j++)
    for (Index k = j < whole ? deep : 0; k < depth; k++) *place(k, j) = *b.at(k, j);
}

static void block(decltype(tile<1, 1>) multiply, Index rows, Index depth, Index columns,
                  const Packed& packed, Matrix start, Matrix c) {
  for (Index j = 0; j < columns; j += TILE_COLUMNS)
    for (Index i = 0; i < rows; i += TILE_ROWS) {
      const float *a = packed.a + i * PITCH, *b = packed.b + j * PITCH;
      Index height = std::min(TILE_ROWS, rows - i), width = std::min(TILE_COLUMNS, columns - j);
      if (height == TILE_ROWS && width == TILE_COLUMNS) {
        multiply(depth, a, b, start.from(i, j), c.from(i, j));
        continue;
      }
      float edge[TILE_ROWS][TILE_COLUMNS];
      multiply(depth, a, b, {}, {edge[0], TILE_COLUMNS, 1});
      for (Index y = 0; y < height; y++)
        for (Index x = 0; x < width; x++)
          c.at(i + y, j)[x] = start.data ? start.at(i + y, j)[x] + edge[y][x] : edge[y][x];
    }
}

static void strip(Index rows, Index inner, Index columns, Matrix a, Matrix b, Matrix bias, Matrix c) {
  thread_local std::unique_ptr<Packed> packed(new Packed);
  auto multiply = a.column_step == 1 ? tile<PITCH, 1> : tile<1, TILE_ROWS>;
  Index passes = (inner - 1) / DEPTH + 1, even_depth = (inner - 1) / passes / LANES * LANES + LANES;
  // With one block of rows each panel is used once, so it is packed just before that.
  bool is_short = rows <= BLOCK_ROWS;
  Index span = !is_short ? BLOCK_COLUMNS : b.column_step == 1 ? 8 * TILE_COLUMNS : TILE_COLUMNS;
  for (Index k = 0; k < inner; k += even_depth)
    for (Index j = 0; j < columns; j += span) {
      Index depth = std::min(even_depth, inner - k), width = std::min(span, columns - j);
      pack_b(b.from(k, j), depth, width, packed->b);
      for (Index i = 0; i < rows; i += BLOCK_ROWS) {
        Index height = std::min(BLOCK_ROWS, rows - i);
        if (!is_short || j == 0) pack_a(a.from(i, k), height, depth, packed->a);
        block(multiply, height, depth, width, *packed, (k ? c : bias).from(i, j), c.from(i, j));
      }
    }
}

// c = bias + a @ b. Each thread takes a strip across the longer side, so that they share nothing.
extern "C" void product(Index threads, Index rows, Index inner, Index columns, float* bias_data,
                        float* a_data, Index a_row_step, Index a_column_step,
                        float* b_data, Index b_row_step, Index b_column_step,
                        float* c_data, Index c_row_step) {
  Matrix a{a_data, a_row_step, a_column_step}, b{b_data, b_row_step, b_column_step};
  Matrix bias{bias_data, 0, 1}, c{c_data, c_row_step, 1};
  bool by_rows = rows > columns;
  Index size = by_rows ? rows : columns, unit = by_rows ? TILE_ROWS : TILE_COLUMNS;
  Index units = (size - 1) / unit + 1;
#pragma omp parallel for num_threads(threads)
  for (Index part = 0; part < threads; part++) {
    Index first = units * part / threads * unit;
    Index count = std::min(size, units * (part + 1) / threads * unit) - first;
    if (count > 0 && by_rows)
      strip(count, inner, columns, a.from(first, 0), b, bias, c.from(first, 0));
    else if (count > 0)
      strip(rows, inner, count, a, b.from(0, first), bias.from(0, first), c.from(0, first));
  }
}
