// Attention without dropout, for a block of queries at a time, whose scores stay in the cache.

constexpr Index QUERIES = 4 * TILE_ROWS;
constexpr float MINUS_INFINITY = -std::numeric_limits<float>::infinity();

// Makes weights of the first `seen` scores, and zeros of the others. Gives the inverse of their
// sum. There is room for whole vectors.
static inline float to_weights(float* scores, Index seen, Index count, float scale, Matrix mask) {
  Vector peaks(MINUS_INFINITY), sums(0.f);
  for (Index j = 0; j < seen; j += LANES) {
    Vector x = Vector::loadu(scores + j) * Vector(scale);
    if (mask.data) x += load(mask.at(0, j), mask.column_step, seen - j);
    if (seen - j < LANES) x = Vector::set(Vector(MINUS_INFINITY), x, seen - j);
    x.store(scores + j);
    peaks = clamp_min(x, peaks);  // A NaN that this loses still reaches the sum.
  }
  float peak =
      at::vec::vec_reduce_all<float>([](Vector x, Vector y) { return clamp_min(x, y); }, peaks);
  // As in PyTorch, a query that sees no key gives zeros.
  Vector shift(peak == MINUS_INFINITY ? 0.f : peak);
  for (Index j = 0; j < seen; j += LANES) {
    Vector x = quick::exp(Vector::loadu(scores + j) - shift);
    x.store(scores + j), sums += x;
  }
  std::fill(scores + seen, scores + count, 0.f);
  float sum = sum_of(sums);
  return sum == 0 ? 1 : 1 / sum;
}

template <class Half>
static void widen(const Operand& x, Index first, float* to) {
  const Half* row = reinterpret_cast<const Half*>(x.data) + first;
  for (Index i = 0; i < x.rows(); i++, row += x.step[2], to += x.columns()) {
    Index j = 0;
    for (; x.step[3] == 1 && j + LANES <= x.columns(); j += LANES) widened(row + j).store(to + j);
    for (; j < x.columns(); j++) to[j] = row[j * x.step[3]];
  }
}

// One head's keys or values as floats. Those in 16 bits are widened into `room`.
static Matrix head_of(const Operand& x, Index n, Index head, float* room) {
  if (x.type == c10::kFloat) return x.whole(n, head);
  auto* convert = x.type == c10::kBFloat16 ? widen<at::BFloat16> : widen<at::Half>;
  convert(x, n * x.step[0] + head * x.step[1], room);
  return {room, x.columns(), 1};
}

// The operands are the result, query, key, value and mask. The numbers are the scale, and whether
// it is causal. Several heads may share a key and a value, which may have 16 bits.
KERNEL(attention) {
  const Operand &out = operands[0], &query = operands[1], &key = operands[2], &value = operands[3];
  const Index heads = query.size[1], queries = query.rows(), keys = key.rows();
  const Index depth = query.columns(), width = value.columns(), all_heads = query.size[0] * heads;
  const float scale = numbers[0];
  const bool is_causal = numbers[1];
  const bool is_narrow = key.type != c10::kFloat;
  const Matrix first_keys = is_narrow ? Matrix{nullptr, depth, 1} : key.whole();
  const bool has_few = suits_few_rows(queries, query.whole(), first_keys.transposed()) &&
                       (is_narrow || value.whole().column_step == 1);
  if (all_heads * (queries + 4) * keys * depth < 4 * MIN_PARALLEL) threads = 1;
  const Index parts = std::min(parts_of(queries, QUERIES), all_heads >= 8 * threads ? 1 : threads);
  const Index pitch = rounded_up(keys, 2 * LINE) + LINE;
  const Index key_floats = has_few ? 0 : packed_size(depth, keys);
  const Index value_floats = has_few ? 0 : packed_size(keys, width);
  const Index used = key_floats + value_floats + QUERIES * pitch;
  const Index room = is_narrow ? keys * std::max(depth, width) : 0;

  auto attend = [&](Index task, float* scratch) {
    Index n = task / parts / heads, head = task / parts % heads;
    Matrix q = query.whole(n, head), mask = operands[4].matrix(n, head),
           result = out.whole(n, head);
    auto values = [&] { return head_of(value, n, head / (heads / value.size[1]), scratch + used); };
    Matrix k = head_of(key, n, head / (heads / key.size[1]), scratch + used).transposed();
    Panels packed_k{scratch, Panels::step_for(depth)};
    Panels packed_v{scratch + key_floats, Panels::step_for(keys)};
    Matrix scores{scratch + key_floats + value_floats, pitch, 1};
    if (!has_few) pack_b(k, depth, keys, packed_k), pack_b(values(), keys, width, packed_v);
    Lookahead none;
    // The parts take blocks in turns, since a causal one's work grows with its place.
    for (Index i = task % parts * QUERIES; i < queries; i += parts * QUERIES) {
      Index rows = std::min(QUERIES, queries - i),
            count = is_causal ? std::min(keys, i + rows) : keys;
      if (has_few) few_rows(rows, depth, count, q, k, {}, scores);
      for (Index j = 0; !has_few && j < count; j += PANEL)
        block(rows, depth, rounded_up(std::min(PANEL, count - j), LANES), q.from(i, 0),
              {packed_k.at(0, j), 0}, {}, scores.from(0, j), none);
      float factors[QUERIES];
      for (Index r = 0; r < rows; r++)
        factors[r] = to_weights(scores.at(r, 0), is_causal ? std::min(count, i + r + 1) : count,
                                count, scale, mask.from(i + r, 0));
      Matrix c = result.from(i, 0);
      if (has_few) few_rows(rows, count, width, scores, values(), {}, c);
      for (Index j = 0; !has_few && j < count; j += DEPTH)
        block(rows, std::min(DEPTH, count - j), width, scores.from(0, j),
              {packed_v.at(j, 0), packed_v.step}, j ? c : Matrix{}, c, none);
      for (Index r = 0; r < rows; r++)
        for (Index j = 0; j < width; j++) c.at(r, 0)[j] *= factors[r];
    }
  };
  return for_each_task(threads, all_heads * parts, used + room, attend);
}
