// The pieces of a float32 matmul, for one thread: c = start + a @ b, where `start` may have no
// data. They are blocked for the caches as Goto and van de Geijn describe.

// A tile of the result stays in registers.
constexpr Index TILE_ROWS = 6, TILE_VECTORS = LANES / 4, PANEL = TILE_VECTORS * LANES;
// Up to this many rows, packing `b` would take longer than multiplying.
constexpr Index FEW_ROWS = 4;

#define UNROLLED _Pragma("GCC unroll 8")

static inline Vector load(const float* x, Index step, Index count) {
  if (step == 1) return count >= LANES ? Vector::loadu(x) : Vector::loadu(x, count);
  float lanes[LANES] = {};
  for (Index i = 0; i < std::min(count, LANES); i++) lanes[i] = x[i * step];
  return Vector::loadu(lanes);
}

static inline float sum_of(Vector x) { return at::vec::vec_reduce_all<float>(std::plus(), x); }

// Walks over the part of a matrix that is needed next, so that it arrives during the sums.
struct Lookahead {
  const float* row = nullptr;
  Index rows = 0, length = 0, step = 0, done = 0;

  Lookahead() = default;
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

// `b` is a packed panel. The last vector may reach beyond `width`.
template <int ROWS, int VECTORS>
static void tile(Index depth, Index width, const Matrix& a, const float* b, const Matrix& start,
                 const Matrix& c, Lookahead& next) {
  Vector sums[ROWS][VECTORS];
#define EACH_SUM UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int j = 0; j < VECTORS; j++)
  EACH_SUM {
    sums[i][j] = Vector(0.f);
    __builtin_prefetch(c.data + i * c.row_step + j * LANES);
  }
  Lookahead ahead = next;  // A copy can stay in registers.
  const float* x = a.data;
  const Index row_step = a.row_step, depth_step = a.column_step;
#pragma GCC unroll 2
  for (Index k = 0; k < depth; k++, x += depth_step, b += PANEL) {
    ahead.advance();
    EACH_SUM sums[i][j] = fmadd(Vector(x[i * row_step]), Vector::loadu(b + j * LANES), sums[i][j]);
  }
  next = ahead;
  float* to = c.data;
  const float* from = start.data;
  const Index to_step = c.row_step, from_step = start.row_step;
  if (width == VECTORS * LANES && (!from || start.column_step == 1)) {
    if (from) EACH_SUM sums[i][j] += Vector::loadu(from + i * from_step + j * LANES);
    EACH_SUM sums[i][j].store(to + i * to_step + j * LANES);
    return;
  }
  float edge[ROWS][VECTORS * LANES];
  EACH_SUM sums[i][j].store(edge[i] + j * LANES);
#pragma GCC unroll 1
  for (Index i = 0; i < ROWS; i++)
#pragma GCC unroll 1
    for (Index j = 0; j < width; j += LANES) {
      Vector sum = Vector::loadu(edge[i] + j);
      if (from) sum += load(start.at(i, j), start.column_step, width - j);
      sum.store(to + i * to_step + j, std::min(LANES, width - j));
    }
}

template <int... N>
constexpr auto tiles(std::integer_sequence<int, N...>) {
  return std::array{tile<N / TILE_VECTORS + 1, N % TILE_VECTORS + 1>...};
}
// By rows, and then by vectors.
constexpr auto TILES = tiles(std::make_integer_sequence<int, TILE_ROWS * TILE_VECTORS>());

// A matrix in panels that are one tile wide, each stored row by row.
struct Panels {
  float* data;
  Index step;

  // Panels that are a power of two apart would compete for one set of the cache.
  static constexpr Index step_for(Index depth) { return depth * PANEL + LINE; }
  float* at(Index k, Index j) const { return data + j / PANEL * step + k * PANEL + j % PANEL; }
};

static void pack_b(Matrix b, Index depth, Index columns, Panels packed) {
  Index wide = 0, deep = depth;
  if (b.column_step == 1) {
    wide = columns - columns % PANEL;
    for (Index k = 0; k < depth; k++)
      for (Index j = 0; j < wide; j += PANEL) {
        float *from = b.at(k, 0) + j, *to = packed.at(k, j);
        UNROLLED for (Index i = 0; i < PANEL; i += LANES) {
          __builtin_prefetch(from + 8 * b.row_step + i, 0, 2);
          Vector::loadu(from + i).store(to + i);
        }
      }
  } else if (b.row_step == 1) {
    wide = columns - columns % LANES, deep -= depth % LANES;
    for (Index j = 0; j < wide; j += LANES)
      for (Index k = 0; k < deep; k += LANES)
        at::vec::transpose_mxn<float, LANES, LANES>(b.at(k, j), b.column_step, packed.at(k, j),
                                                    PANEL);
  }
  for (Index j = 0; j < columns; j += LANES)
    for (Index k = j < wide ? deep : 0; k < depth; k++)
      load(b.at(k, j), b.column_step, columns - j).store(packed.at(k, j));
}

// For one tile's rows of `a`.
static inline void row_of_tiles(Index rows, Index depth, Index columns, Matrix a, Panels b,
                                Matrix start, Matrix c, Lookahead& next) {
  for (Index j = 0; j < columns; j += PANEL) {
    Index width = std::min(PANEL, columns - j);
    TILES[(rows - 1) * TILE_VECTORS + (width - 1) / LANES](depth, width, a, b.at(0, j),
                                                           start.from(0, j), c.from(0, j), next);
  }
}

static inline void block(Index rows, Index depth, Index columns, Matrix a, Panels b, Matrix start,
                         Matrix c, Lookahead& next) {
  for (Index i = 0; i < rows; i += TILE_ROWS)
    row_of_tiles(std::min(TILE_ROWS, rows - i), depth, columns, a.from(i, 0), b, start.from(i, 0),
                 c.from(i, 0), next);
}

// A copy of a matrix in 16 bits, with the same values and steps. There may be none.
struct Halved {
  const float* original;
  const void* data;
  bool is_bfloat;
};

template <class Half>
static inline Vector widened(const Half* from) {
  Vector wide;
  if constexpr (std::is_same_v<Half, at::BFloat16>)
    at::vec::load_fp32_from_bf16(from, wide);
  else
    at::vec::load_fp32_from_fp16(from, wide);
  return wide;
}

// The floats at an address in the original matrix, from that or from its copy in `Half`s.
template <class Half>
static inline Vector load_weights(const float* at, const Halved& copy, Index count) {
  if constexpr (std::is_same_v<Half, float>) {
    return load(at, 1, count);
  } else {
    const Half* from = static_cast<const Half*>(copy.data) + (at - copy.original);
    Half rest[LANES];
    if (count < LANES) {
      for (Index i = 0; i < LANES; i++) rest[i] = i < count ? from[i] : Half(0.f);
      from = rest;
    }
    __builtin_prefetch(from + 32 * LINE);
    return widened(from);
  }
}

// A linear layer on a few rows, as in decoding, is bound by memory. Both factors are read along
// their sums.
template <int COLUMNS, class Half>
static inline void dots(Index rows, Index inner, Matrix a, Matrix b, Halved copy, Matrix start,
                        Matrix c) {
  for (Index i = 0; i < rows; i++) {
    Vector sums[COLUMNS];
    UNROLLED for (Vector& each : sums) each = Vector(0.f);
    const float* x = a.at(i, 0);
    Index k = 0;
    for (; k + LANES <= inner; k += LANES)
      UNROLLED for (int j = 0; j < COLUMNS; j++) sums[j] =
          fmadd(Vector::loadu(x + k), load_weights<Half>(b.at(0, j) + k, copy, LANES), sums[j]);
    UNROLLED for (int j = 0; j < COLUMNS; j++) {
      if (Index rest = inner - k)
        sums[j] = fmadd(Vector::loadu(x + k, rest), load_weights<Half>(b.at(0, j) + k, copy, rest),
                        sums[j]);
      *c.at(i, j) = start.data ? *start.at(i, j) + sum_of(sums[j]) : sum_of(sums[j]);
    }
  }
}

// A column from each quarter makes four long streams, which the processor fetches ahead.
template <class Half>
static void in_quarters(Index rows, Index inner, Index columns, Matrix a, Matrix b, Halved copy,
                        Matrix start, Matrix c) {
  Index quarter = columns / 4;
  auto spaced = [=](Matrix x, Index j) {
    return Matrix{x.from(0, j).data, x.row_step, x.column_step * quarter};
  };
  for (Index j = 0; j < quarter; j++)
    dots<4, Half>(rows, inner, a, spaced(b, j), copy, spaced(start, j), spaced(c, j));
  for (Index j = 4 * quarter; j < columns; j++)
    dots<1, Half>(rows, inner, a, b.from(0, j), copy, start.from(0, j), c.from(0, j));
}

// The same for a weight that is stored the other way: `DEPTH` of its rows, added to the result's.
template <int DEPTH>
static inline void scaled_rows(Index columns, Matrix a, Matrix b, Matrix start, float* c) {
  Vector factors[DEPTH];
  UNROLLED for (int k = 0; k < DEPTH; k++) factors[k] = Vector(*a.at(0, k));
  for (Index j = 0; j < columns; j += LANES) {
    Index count = std::min(LANES, columns - j);
    Vector sum(0.f);
    UNROLLED for (int k = 0; k < DEPTH; k++) {
      __builtin_prefetch(b.at(k + DEPTH, 0) + j);
      sum = fmadd(factors[k], load(b.at(k, 0) + j, 1, count), sum);
    }
    if (start.data) sum += load(start.at(0, j), start.column_step, count);
    count == LANES ? sum.store(c + j) : sum.store(c + j, count);
  }
}

static bool suits_few_rows(Index rows, Matrix a, Matrix b) {
  return rows <= FEW_ROWS && (b.column_step == 1 || (b.row_step == 1 && a.column_step == 1));
}

static void few_rows(Index rows, Index inner, Index columns, Matrix a, Matrix b, Matrix start,
                     Matrix c, Halved copy = {}) {
  if (b.row_step == 1 && a.column_step == 1) {
    auto* multiply = !copy.data       ? in_quarters<float>
                     : copy.is_bfloat ? in_quarters<at::BFloat16>
                                      : in_quarters<at::Half>;
    return multiply(rows, inner, columns, a, b, copy, start, c);
  }
  for (Index k = 0, depth; k < inner; k += depth) {
    depth = k + 8 <= inner ? 8 : 1;
    for (Index i = 0; i < rows; i++)
      (depth == 8 ? scaled_rows<8> : scaled_rows<1>)(columns, a.from(i, k), b.from(k, 0),
                                                     (k ? c : start).from(i, 0), c.at(i, 0));
  }
}
