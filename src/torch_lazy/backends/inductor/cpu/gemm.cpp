// A float32 matmul for AVX2 and AVX-512, blocked for the caches as Goto and van de Geijn
// describe. PyTorch's libraries are tuned for Intel's processors. matmul.py takes this where
// it is faster.

#include <torch/csrc/inductor/cpp_prefix.h>
#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

using Vector = at::vec::Vectorized<float>;
using Index = int64_t;

// A tile of the result stays in registers, and the packed parts of `a` and `b` in the caches.
constexpr Index LANES = Vector::size(), LINE = 16;
constexpr Index TILE_ROWS = 6, TILE_VECTORS = LANES / 4, TILE_COLUMNS = TILE_VECTORS * LANES;
// Processors with AVX-512 have the larger caches.
constexpr Index DEPTH = LANES == 16 ? 384 : 256, BLOCK_ROWS = (LANES == 16 ? 44 : 22) * TILE_ROWS;
constexpr Index BLOCK_COLUMNS = LANES == 16 ? 256 : 512;
// Rows or panels that are a power of two apart would compete for one set of the cache.
constexpr Index PITCH = DEPTH + LINE;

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

// Walks over the part of a matrix that is to be packed next, so that it arrives during the sums.
struct Lookahead {
  const float* row;
  Index rows, length, step, done = 0;

  Lookahead(Matrix x, Index height, Index width)
      : row(x.data), rows(height), length(width), step(x.row_step) {
    if (x.column_step != 1) rows = width, length = height, step = x.column_step;
  }
  void advance() {
    if (rows <= 0) return;
    __builtin_prefetch(row + done, 0, 2);
    if ((done += LINE) >= length) done = 0, row += step, rows--;
  }
};

// c = start + a @ b for a tile, or its first rows and vectors. `start` may have no data.
template <int ROWS, int VECTORS, Index ROW_STEP, Index DEPTH_STEP>
static void tile(Index depth, const float* a, const float* b, Matrix start, Matrix c,
                 Lookahead& next) {
  Vector sums[ROWS][VECTORS];
#define EACH_SUM _Pragma("GCC unroll 8") for (int i = 0; i < ROWS; i++) \
                 _Pragma("GCC unroll 8") for (int j = 0; j < VECTORS; j++)
  EACH_SUM {
    sums[i][j] = Vector(0.f);
    __builtin_prefetch(c.data + i * c.row_step + j * LANES);
  }
  Lookahead ahead = next;  // A copy can stay in registers.
#pragma GCC unroll 2
  for (Index k = 0; k < depth; k++, a += DEPTH_STEP, b += TILE_COLUMNS) {
    ahead.advance();
    EACH_SUM sums[i][j] = fmadd(Vector(a[i * ROW_STEP]), Vector::loadu(b + j * LANES), sums[i][j]);
  }
  next = ahead;
  EACH_SUM {
    if (start.data) sums[i][j] += Vector::loadu(start.data + i * start.row_step + j * LANES);
    sums[i][j].store(c.data + i * c.row_step + j * LANES);
  }
}

using Tile = decltype(tile<1, 1, 1, 1>)*;

// By pairs of rows, and then by vectors.
template <Index ROW_STEP, Index DEPTH_STEP, int... N>
static const Tile* tiles(std::integer_sequence<int, N...>) {
  static const Tile all[] = {
      tile<N / TILE_VECTORS * 2 + 2, N % TILE_VECTORS + 1, ROW_STEP, DEPTH_STEP>...};
  return all;
}
constexpr std::make_integer_sequence<int, TILE_ROWS / 2 * TILE_VECTORS> SHAPES;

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
    return packed + (j & -TILE_COLUMNS) * PITCH + k * TILE_COLUMNS + (j & (TILE_COLUMNS - 1));
  };
  Index whole = columns - columns % LANES, deep = depth;
  if (b.column_step == 1) {
    for (Index k = 0; k < depth; k++)
      for (Index j = 0; j < whole; j += LANES) {
        __builtin_prefetch(b.at(k + 8, 0) + j, 0, 2);
        Vector::loadu(b.at(k, 0) + j).store(place(k, j));
      }
  } else {
    deep -= depth % LANES;
    for (Index j = 0; j < whole; j += LANES)
      for (Index k = 0; k < deep; k += LANES)
        at::vec::transpose_mxn<float, LANES, LANES>(b.at(k, j), b.column_step, place(k, j),
                                                    TILE_COLUMNS);
  }
  for (Index k = 0; k < depth && whole < columns; k++) Vector(0.f).store(place(k, whole));
  for (Index j = 0; j < columns; j++)
    for (Index k = j < whole ? deep : 0; k < depth; k++) *place(k, j) = *b.at(k, j);
}

static void block(const Tile* shapes, Index rows, Index depth, Index columns, const Packed& packed,
                  Matrix start, Matrix c, Lookahead next) {
  for (Index j = 0; j < columns; j += TILE_COLUMNS)
    for (Index i = 0; i < rows; i += TILE_ROWS) {
      const float *a = packed.a + i * PITCH, *b = packed.b + j * PITCH;
      Index height = std::min(TILE_ROWS, rows - i), width = std::min(TILE_COLUMNS, columns - j);
      Tile multiply = shapes[(height - 1) / 2 * TILE_VECTORS + (width - 1) / LANES];
      if (height % 2 == 0 && width % LANES == 0) {
        multiply(depth, a, b, start.from(i, j), c.from(i, j), next);
        continue;
      }
      float edge[TILE_ROWS][TILE_COLUMNS];
      multiply(depth, a, b, {}, {edge[0], TILE_COLUMNS, 1}, next);
      for (Index y = 0; y < height; y++)
        for (Index x = 0; x < width; x++)
          c.at(i + y, j)[x] = start.data ? start.at(i + y, j)[x] + edge[y][x] : edge[y][x];
    }
}

// A linear layer on a few rows, as in decoding, is bound by memory. Packing would double its time.
static void dots(Index rows, Index inner, Index columns, Matrix a, Matrix b, Matrix bias, Matrix c) {
  for (Index j = 0; j < columns; j++)
    for (Index i = 0; i < rows; i++) {
      Vector sums[4] = {0.f, 0.f, 0.f, 0.f};
      const float *x = a.at(i, 0), *y = b.at(0, j);
      Index k = 0;
      while (k + 4 * LANES <= inner)
        for (Vector& sum : sums) {
          __builtin_prefetch(y + k + 512);
          sum = fmadd(Vector::loadu(x + k), Vector::loadu(y + k), sum), k += LANES;
        }
      Vector all = sums[0] + sums[1] + sums[2] + sums[3];
      float total = at::vec::vec_reduce_all<float>(std::plus(), all);
      for (; k < inner; k++) total += x[k] * y[k];
      *c.at(i, j) = bias.data ? *bias.at(i, j) + total : total;
    }
}

static void strip(Index rows, Index inner, Index columns, Matrix a, Matrix b, Matrix bias, Matrix c) {
  if (rows <= 4 && inner >= 16 * LANES && a.column_step == 1 && b.row_step == 1)
    return dots(rows, inner, columns, a, b, bias, c);
  thread_local std::unique_ptr<Packed> packed(new Packed);
  auto shapes = a.column_step == 1 ? tiles<PITCH, 1>(SHAPES) : tiles<1, TILE_ROWS>(SHAPES);
  Index passes = (inner - 1) / DEPTH + 1, even_depth = (inner - 1) / passes / LANES * LANES + LANES;
  // With one block of rows each panel is used once, so it is packed just before that.
  bool is_short = rows <= BLOCK_ROWS;
  Index span = !is_short ? BLOCK_COLUMNS : b.column_step == 1 ? 128 : TILE_COLUMNS;
  for (Index k = 0; k < inner; k += even_depth)
    for (Index j = 0; j < columns; j += span) {
      Index depth = std::min(even_depth, inner - k), width = std::min(span, columns - j);
      Index deeper = inner - k - depth, beside = columns - j - width;
      pack_b(b.from(k, j), depth, width, packed->b);
      for (Index i = 0; i < rows; i += BLOCK_ROWS) {
        Index height = std::min(BLOCK_ROWS, rows - i), below = rows - i - height;
        if (!is_short || j == 0) pack_a(a.from(i, k), height, depth, packed->a);
        Lookahead next(b.from(k + depth, 0), std::min(depth, deeper), std::min(span, columns));
        if (beside) next = Lookahead(b.from(k, j + width), depth, std::min(span, beside));
        if (below) next = Lookahead(a.from(i + height, k), std::min(height, below), depth);
        block(shapes, height, depth, width, *packed, (k ? c : bias).from(i, j), c.from(i, j), next);
      }
    }
}

// For a small result and long sums, of which each thread takes a stretch.
static void in_stretches(Index threads, Index rows, Index inner, Index columns, Matrix a, Matrix b,
                         Matrix bias, Matrix c) {
  std::vector<float> parts((threads - 1) * rows * columns);
  auto result = [&](Index part) {
    return part ? Matrix{&parts[(part - 1) * rows * columns], columns, 1} : c;
  };
#pragma omp parallel for num_threads(threads)
  for (Index part = 0; part < threads; part++) {
    Index first = inner * part / threads, count = inner * (part + 1) / threads - first;
    strip(rows, count, columns, a.from(0, first), b.from(first, 0), part ? Matrix{} : bias,
          result(part));
  }
  for (Index part = 1; part < threads; part++)
    for (Index i = 0; i < rows; i++)
      for (Index j = 0; j < columns; j++) c.at(i, 0)[j] += result(part).at(i, 0)[j];
}

// c = bias + a @ b. Each thread takes a strip across the longest side, so that they share nothing.
extern "C" void gemm(Index threads, Index rows, Index inner, Index columns,
                     float* bias_data, Index bias_row_step,
                     float* a_data, Index a_row_step, Index a_column_step,
                     float* b_data, Index b_row_step, Index b_column_step,
                     float* c_data, Index c_row_step) {
  Matrix a{a_data, a_row_step, a_column_step}, b{b_data, b_row_step, b_column_step};
  Matrix bias{bias_data, bias_row_step, 1}, c{c_data, c_row_step, 1};
  if (inner >= 4 * threads * std::max(rows, columns) && rows * columns <= BLOCK_ROWS * DEPTH)
    return in_stretches(threads, rows, inner, columns, a, b, bias, c);
  bool by_rows = rows >= columns;
  Index size = by_rows ? rows : columns, unit = by_rows ? 2 : LINE;
  Index units = (size - 1) / unit + 1;
#pragma omp parallel for num_threads(threads)
  for (Index part = 0; part < threads; part++) {
    Index first = units * part / threads * unit;
    Index count = std::min(size, units * (part + 1) / threads * unit) - first;
    if (count > 0 && by_rows)
      strip(count, inner, columns, a.from(first, 0), b, bias.from(first, 0), c.from(first, 0));
    else if (count > 0)
      strip(rows, inner, count, a, b.from(0, first), bias.from(0, first), c.from(0, first));
  }
}
