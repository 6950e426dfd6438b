// The CPU generator's numbers in bulk. PyTorch takes them one call at a time, which for dropout's
// masks is a tenth of a training step.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <mutex>

namespace torch_lazy {

constexpr int kWords = at::MERSENNE_STATE_N, kShift = at::MERSENNE_STATE_M;

// Matsumoto and Nishimura's recurrence.
inline void renew(uint32_t* state) {
  auto twisted = [](uint32_t upper, uint32_t lower) {
    return ((upper & at::UMASK) | (lower & at::LMASK)) >> 1 ^ (-(lower & 1) & at::MATRIX_A);
  };
#pragma omp simd
  for (int i = 0; i < kWords - kShift; i++)
    state[i] = state[i + kShift] ^ twisted(state[i], state[i + 1]);
#pragma omp simd safelen(kWords - kShift)
  for (int i = kWords - kShift; i < kWords - 1; i++)
    state[i] = state[i + kShift - kWords] ^ twisted(state[i], state[i + 1]);
  state[kWords - 1] = state[kShift - 1] ^ twisted(state[kWords - 1], state[0]);
}

inline void next_words(at::mt19937_data_pod& engine, uint32_t* __restrict words, int count) {
  while (count > 0) {
    if (engine.left_ == 1) renew(engine.state_.data()), engine.left_ += kWords, engine.next_ = 0;
    int taken = std::min(count, engine.left_ - 1);
    const uint32_t* state = engine.state_.data() + engine.next_;
#pragma omp simd
    for (int i = 0; i < taken; i++) {
      uint32_t x = state[i] ^ state[i] >> 11;
      x ^= x << 7 & 0x9d2c5680;
      x ^= x << 15 & 0xefc60000;
      words[i] = x ^ x >> 18;
    }
    engine.left_ -= taken, engine.next_ += taken, words += taken, count -= taken;
  }
}

// Whether each of the next doubles in [0, 1), which have 53 bits of two words, is below `p`.
inline void draw_below(double p, bool* flags, int64_t count) {
  const uint64_t bound = std::ceil(std::ldexp(p, 53));
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  std::lock_guard<std::mutex> lock(generator.mutex());
  auto* own = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = own->engine();
  at::mt19937_data_pod state = engine.data();
  for (uint32_t words[2 * kWords]; count > 0; flags += kWords, count -= kWords) {
    int size = std::min<int64_t>(count, kWords);
    next_words(state, words, 2 * size);
    for (int i = 0; i < size; i++)
      flags[i] = (uint64_t{words[2 * i] & 0x1fffff} << 32 | words[2 * i + 1]) < bound;
  }
  engine.set_data(state);
  own->set_engine(engine);
}

}  // namespace torch_lazy
