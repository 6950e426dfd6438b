// 3x3 convolutions by Winograd's F(2x2, 3x3), as Lavin and Gray describe: a patch of 4x4 pixels
// gives 2x2 results with 16 multiplications, not 36. Channels are last, and fill whole vectors.

constexpr Index PLACES = 16, MAX_PATCHES = 12 * TILE_ROWS, WINOGRAD_SPAN = 128;

// Applies a transform of lines to each column of a square, and then to each row.
template <int FROM, int TO, class Read, class Transform, class Write>
static inline void both_ways(Read read, Transform transform, Write write) {
  std::array<Vector, TO> columns[FROM];
  UNROLLED for (int j = 0; j < FROM; j++) columns[j] = transform([&](int i) { return read(i, j); });
  UNROLLED for (int i = 0; i < TO; i++) {
    std::array<Vector, TO> row = transform([&](int j) { return columns[j][i]; });
    UNROLLED for (int j = 0; j < TO; j++) write(i, j, row[j]);
  }
}

// The operands are the result, which has a matrix's panels for each place, and the filter.
KERNEL(winograd_filter) {
  const Operand& filter = operands[1];
  const Index outputs = filter.size[0], channels = filter.size[1];
  const Index size = packed_size(channels, outputs);
  const Panels panels{operands[0].data, Panels::step_for(channels)};
  auto transform = [](auto at) -> std::array<Vector, 4> {
    Vector first = at(0), middle = at(1), last = at(2), half(0.5f);
    return {first, (first + last + middle) * half, (first + last - middle) * half, last};
  };
  return for_each_task(threads, outputs / LANES, 0, [&](Index task, float*) {
    for (Index c = 0, k = task * LANES; c < channels; c++)
      both_ways<3, 4>(
          [&](int i, int j) { return load(filter.matrix(k, c).at(i, j), filter.step[0], LANES); },
          transform,
          [&](int i, int j, Vector x) { x.store(panels.at(c, k) + (4 * i + j) * size); });
  });
}

// The operands are the result, the images, the transformed filter, the bias, and an int that is
// set if a result is not finite. The numbers are the padding.
KERNEL(winograd) {
  const Operand &out = operands[0], &x = operands[1];
  const Matrix bias = operands[3].matrix();
  const Index channels = x.size[1], outputs = out.size[1], size = packed_size(channels, outputs);
  const Index down = parts_of(out.rows(), 2), across = parts_of(out.columns(), 2);
  const Index all = out.size[0] * down * across, top = numbers[0], left = numbers[1];
  const Index blocks = rounded_up(parts_of(all, channels > 128 ? MAX_PATCHES : 24), threads);
  const Index most = rounded_up(parts_of(all, blocks), TILE_ROWS);
  const Index pitch = channels + LINE, sums_pitch = WINOGRAD_SPAN + LINE;
  const Index place_step = most * pitch + LINE, sums_step = most * sums_pitch + LINE;

  // Calls `work(patch, image, row, column)`, with the place of a patch's first result.
  auto for_each_patch = [&](Index first, Index count, auto work) {
    for (Index i = 0, n = first; i < count; i++, n++)
      work(i, n / across / down, n / across % down * 2, n % across * 2);
  };
  auto transform_patches = [&](Index first, Index count, float* patches) {
    for_each_patch(first, count, [&](Index patch, Index image, Index row, Index column) {
      const float* pixels[4][4];
      for (Index i = 0, r = row - top; i < 4; i++, r++)
        for (Index j = 0, c = column - left; j < 4; j++, c++) {
          bool is_inside = r >= 0 && r < x.rows() && c >= 0 && c < x.columns();
          pixels[i][j] = is_inside ? x.matrix(image).at(r, c) : nullptr;
        }
      float* to = patches + patch * pitch;
      for (Index c = 0, step = place_step; c < channels; c += LANES)
        both_ways<4, 4>(
            [&](int i, int j) { return pixels[i][j] ? Vector::loadu(pixels[i][j] + c) : 0.f; },
            [](auto at) -> std::array<Vector, 4> {
              Vector second = at(1), third = at(2);
              return {at(0) - third, second + third, third - second, second - at(3)};
            },
            [&](int i, int j, Vector each) { each.store(to + (4 * i + j) * step + c); });
    });
  };
  auto write_results = [&](Index first, Index count, const float* sums, Index k, Index width) {
    Vector zeros(0.f);
    for_each_patch(first, count, [&](Index patch, Index image, Index row, Index column) {
      const Matrix to = out.matrix(image, k).from(row, column);
      const Index rows = out.rows() - row, columns = out.columns() - column, step = sums_step;
      const float* from = sums + patch * sums_pitch;
      for (Index c = 0; c < width; c += LANES) {
        Vector start = bias.data ? load(bias.at(0, k + c), bias.column_step, LANES) : 0.f;
        both_ways<4, 2>([&](int i, int j) { return Vector::loadu(from + (4 * i + j) * step + c); },
                        [](auto at) -> std::array<Vector, 2> {
                          Vector second = at(1), third = at(2);
                          return {at(0) + second + third, second - third - at(3)};
                        },
                        [&](int i, int j, Vector each) {
                          zeros = fmadd(each, Vector(0.f), zeros);
                          if (i < rows && j < columns) (each + start).store(to.at(i, j) + c);
                        });
      }
    });
    if (sum_of(zeros) != 0)
      __atomic_store_n(reinterpret_cast<int*>(operands[4].data), 1, __ATOMIC_RELAXED);
  };

  auto convolve = [&](Index task, float* patches) {
    const Index first = task * most, count = std::min(most, all - first);
    float* sums = patches + PLACES * place_step;
    transform_patches(first, count, patches);
    for (Index k = 0; k < outputs; k += WINOGRAD_SPAN) {
      const Index width = std::min(WINOGRAD_SPAN, outputs - k);
      for (Index place = 0; place < PLACES; place++) {
        Panels filter{operands[2].data + place * size, Panels::step_for(channels)};
        filter.data = filter.at(0, k);
        Lookahead next({filter.data + size, 0, 1}, place + 1 < PLACES,
                       packed_size(channels, width));
        block(count, channels, width, {patches + place * place_step, pitch, 1}, filter, {},
              {sums + place * sums_step, sums_pitch, 1}, next);
      }
      write_results(first, count, sums, k, width);
    }
  };
  return for_each_task(threads, parts_of(all, most), PLACES * (place_step + sums_step), convolve);
}
