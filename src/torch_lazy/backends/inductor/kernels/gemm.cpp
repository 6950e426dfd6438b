// Matmuls, on all threads. PyTorch's libraries are tuned for Intel's processors.

// A block of `b` stays in the second cache. Processors with AVX-512 have the larger ones.
constexpr Index DEPTH = LANES == 16 ? 384 : 256, SPAN = LANES == 16 ? 256 : 128;
constexpr Index PACKED_ROWS = 8 * TILE_ROWS, PACKED_A = TILE_ROWS * DEPTH + LINE;
constexpr Index PACKED_B = SPAN / PANEL * Panels::step_for(DEPTH);
constexpr Index SCRATCH = PACKED_B + PACKED_ROWS / TILE_ROWS * PACKED_A;

struct Product {
  Index rows, inner, columns;
  Matrix a, b, bias, c;
  Panels packed;  // All of `b`, if it has data.
  Halved halved;

  Product part(Index row, Index height, Index column, Index width) const {
    return {std::min(height, rows - row),
            inner,
            std::min(width, columns - column),
            a.from(row, 0),
            b.from(0, column),
            bias.from(row, column),
            c.from(row, column),
            {packed.data ? packed.at(0, column) : nullptr, packed.step},
            halved};
  }
};

// The rows of a transposed `a` are far apart for a tile, and compete for the cache.
static void packing_a(Index rows, Index depth, Index columns, Matrix a, Panels b, Matrix start,
                      Matrix c, Lookahead next, float* packed) {
  for (Index first = 0; first < rows; first += PACKED_ROWS) {
    Index height = std::min(PACKED_ROWS, rows - first), whole = height / TILE_ROWS * TILE_ROWS;
    for (Index k = 0; k < depth; k++) {
      const float* from = a.at(first, k);
      float* to = packed + k * TILE_ROWS;
      for (Index i = 0; i < whole; i += TILE_ROWS, to += PACKED_A)
        std::memcpy(to, from + i, TILE_ROWS * sizeof(float));
      for (Index i = whole; i < height; i++) *to++ = from[i];
    }
    Index below = std::min(PACKED_ROWS, rows - first - height);
    Lookahead more(a.from(first + height, 0), below, below ? depth : 0);
    for (Index i = 0; i < height; i += TILE_ROWS)
      row_of_tiles(std::min(TILE_ROWS, height - i), depth, columns,
                   {packed + i / TILE_ROWS * PACKED_A, 1, TILE_ROWS}, b, start.from(first + i, 0),
                   c.from(first + i, 0), more.rows > 0 ? more : next);
  }
}

// On one thread. Each sum is taken in the same order, whether or not `b` comes packed.
static void in_blocks(const Product& p, float* scratch) {
  Index even_depth = rounded_up(parts_of(p.inner, parts_of(p.inner, DEPTH)), LANES);
  // With few rows to use it, a panel is best packed just before that.
  bool is_short = !p.packed.data && p.rows <= SPAN && p.b.column_step != 1;
  Index span = is_short ? PANEL : rounded_up(parts_of(p.columns, parts_of(p.columns, SPAN)), PANEL);
  for (Index j = 0; j < p.columns; j += span)
    for (Index k = 0; k < p.inner; k += even_depth) {
      Index depth = std::min(even_depth, p.inner - k), width = std::min(span, p.columns - j);
      Index next_k = k + depth < p.inner ? k + depth : 0, next_j = next_k ? j : j + width;
      Index next_depth = std::min(even_depth, p.inner - next_k);
      Index next_width = std::min(span, p.columns - next_j);
      Panels b{scratch, Panels::step_for(depth)};
      Lookahead next;
      if (p.packed.data) {
        b = {p.packed.at(k, j), p.packed.step};
        next = {{p.packed.at(next_k, next_j), b.step, 1},
                parts_of(next_width, PANEL),
                next_depth * PANEL};
      } else {
        pack_b(p.b.from(k, j), depth, width, b);
        if (next_width) next = {p.b.from(next_k, next_j), next_depth, next_width};
      }
      Matrix a = p.a.from(0, k), start = (k ? p.c : p.bias).from(0, j), c = p.c.from(0, j);
      if (a.row_step == 1 && a.column_step > 8 * LINE)
        packing_a(p.rows, depth, width, a, b, start, c, next, scratch + PACKED_B);
      else
        block(p.rows, depth, width, a, b, start, c, next);
    }
}

static void on_one_thread(const Product& p, float* scratch, bool has_few_rows) {
  if (has_few_rows) return few_rows(p.rows, p.inner, p.columns, p.a, p.b, p.bias, p.c, p.halved);
  in_blocks(p, scratch);
}

// For a small result and long sums, of which each thread takes a stretch.
static bool in_stretches(Index threads, const Product& p, bool has_few_rows) {
  Index size = p.rows * p.columns;
  std::unique_ptr<float[]> parts(new (std::nothrow) float[(threads - 1) * size]);
  bool has_run = parts && for_each_task(threads, threads, SCRATCH, [&](Index n, float* scratch) {
                   Index first = p.inner * n / threads, count = p.inner * (n + 1) / threads - first;
                   Matrix c = n ? Matrix{&parts[(n - 1) * size], p.columns, 1} : p.c;
                   on_one_thread({p.rows,
                                  count,
                                  p.columns,
                                  p.a.from(0, first),
                                  p.b.from(first, 0),
                                  n ? Matrix{} : p.bias,
                                  c,
                                  {},
                                  p.halved},
                                 scratch, has_few_rows);
                 });
  for (Index n = 0; has_run && n < threads - 1; n++)
    for (Index i = 0; i < p.rows; i++)
      for (Index j = 0; j < p.columns; j++) p.c.at(i, 0)[j] += parts[n * size + i * p.columns + j];
  return has_run;
}

// How many parts to cut the rows into, so that the threads' parts are near to squares.
static Index row_parts(Index parts, Index rows, Index columns) {
  Index best = 1;
  auto cost = [&](Index n) {
    Index height = rounded_up(parts_of(rows, n), TILE_ROWS);
    // Packing a column of `b` costs about as much as 16 rows of sums.
    return (height + 16) * (rounded_up(parts_of(columns, parts / n), PANEL) + 4);
  };
  for (Index n = 2; n <= parts; n++)
    if (parts % n == 0 && cost(n) < cost(best)) best = n;
  return best;
}

// The operands are c, a, b, the bias, and b's panels or its copy in 16 bits, for c = bias + a @ b.
// There may be a batch.
KERNEL(gemm) {
  const Operand &c = operands[0], &a = operands[1], &b = operands[2], &bias = operands[3];
  const Index batch = c.size[1], rows = c.rows(), inner = a.columns(), columns = c.columns();
  const Operand& prepared = operands[4];
  const bool is_packed = prepared.type == c10::kFloat;
  const bool is_halved = !is_packed && std::equal(b.step, b.step + 4, prepared.step);
  const Panels panels{is_packed ? prepared.data : nullptr, Panels::step_for(inner)};
  const Halved halved{b.data, is_halved ? prepared.data : nullptr, prepared.type == c10::kBFloat16};
  auto product = [&](Index n) -> Product {
    return {rows,          inner,  columns, a.whole(0, n), b.matrix(0, n), bias.matrix(0, n),
            c.whole(0, n), panels, halved};
  };
  const Product first = product(0);
  const bool has_few_rows = suits_few_rows(rows, first.a, first.b);
  if (batch * (rows + 4) * inner * columns < 8 * MIN_PARALLEL) threads = 1;
  if (batch == 1 && threads > 1 && inner >= 4 * threads * std::max(rows, columns) &&
      rows * columns <= SPAN * DEPTH)
    return in_stretches(threads, first, has_few_rows);
  Index parts = batch >= 4 * threads ? 1 : threads / std::gcd(threads, batch);
  Index down = has_few_rows ? 1 : row_parts(parts, rows, columns);
  Index height = rounded_up(parts_of(rows, down), TILE_ROWS);
  Index width = rounded_up(parts_of(columns, parts / down), has_few_rows ? LINE : PANEL);
  Index across = parts_of(columns, width), each = parts_of(rows, height) * across;
  return for_each_task(
      threads, batch * each, has_few_rows ? 0 : SCRATCH, [&](Index n, float* scratch) {
        Product part =
            product(n / each).part(n % each / across * height, height, n % across * width, width);
        on_one_thread(part, scratch, has_few_rows);
      });
}

// A linear layer on a few rows, whose weight has 16 bits and rows without gaps. The operands are c,
// a, the weight and the bias.
KERNEL(linear) {
  const Operand &c = operands[0], &weight = operands[2];
  const Index rows = c.rows(), inner = weight.columns(), columns = c.columns();
  const Matrix given = operands[1].matrix(), b = weight.matrix().transposed();
  std::unique_ptr<float[]> dense(new (std::nothrow) float[rows * inner]);
  if (!dense) return false;
  for (Index i = 0; i < rows; i++)
    for (Index k = 0; k < inner; k++) dense[i * inner + k] = *given.at(i, k);
  // Here `b` is never read as floats. It only counts the elements.
  const Halved halved{weight.data, weight.data, weight.type == c10::kBFloat16};
  const Index width = rounded_up(parts_of(columns, threads), LINE);
  return for_each_task(threads, parts_of(columns, width), 0, [&](Index n, float*) {
    Index j = n * width;
    few_rows(rows, inner, std::min(width, columns - j), {dense.get(), inner, 1},
             {b.at(0, j), 1, b.column_step}, operands[3].matrix().from(0, j), c.whole().from(0, j),
             halved);
  });
}

extern "C" Index packed_size(Index inner, Index columns) {
  return parts_of(columns, PANEL) * Panels::step_for(inner);
}

// The operands are the panels, and b.
KERNEL(pack) {
  const Operand& b = operands[1];
  Panels packed{operands[0].data, Panels::step_for(b.rows())};
  return for_each_task(threads, parts_of(b.columns(), PANEL), 0, [&](Index n, float*) {
    pack_b(b.matrix().from(0, n * PANEL), b.rows(), std::min(PANEL, b.columns() - n * PANEL),
           {packed.at(0, n * PANEL), packed.step});
  });
}
