// bfloat16 through the dot-product instruction, which takes two steps of K at once. It treats
// subnormal numbers as zero, as PyTorch's own kernels do on these processors.
#ifdef __x86_64__
#define GPUOPS_VECTOR_BYTES 64
#define GPUOPS_CONVERTS_BFLOAT16
#define GPUOPS_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512bf16"
// clang-format off
#include "cpu/simd/target_begin.h"
#include "cpu/gemm/packed_matmul.h"
// clang-format on

namespace gpuops::cpu {
namespace {

// A packed word is two neighbours along K, kept in the bits of a float.
struct Pairs {
  using Value = BFloat16;
  using Sum = float;
  static constexpr int kValuesPerWord = 2;

  static GPUOPS_INLINE Vector<float> multiply_add(Vector<float> sums, float a, Vector<float> b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
  }

  static void pack(float* to, int64_t pitch, const Source& source, const Window& window,
                   bool k_is_columns) {
    const bool transposes = !source.reads_along_rows();
    const Source from = transposes ? source.transposed() : source;
    const Window part = transposes ? window.transposed() : window;
    const auto line = [&](int64_t r) {
      return r < part.rows ? from.row<BFloat16>(part.row + r, part.column) : nullptr;
    };
    if (k_is_columns != transposes) {
      pack_lines(to, pitch, transposes, part.rows, ceil_div(part.columns, 2),
                 [&](float* words, int64_t r, int64_t first, int64_t count) {
                   copy_pairs(words, line(r), first, count, part.columns);
                 });
    } else {
      pack_lines(to, pitch, transposes, ceil_div(part.rows, 2), part.columns,
                 [&](float* words, int64_t r, int64_t first, int64_t count) {
                   zip_pairs(words, line(2 * r), line(2 * r + 1), first, count);
                 });
    }
  }

 private:
  static GPUOPS_INLINE uint32_t first_lanes(int64_t count) {
    return count >= 32 ? ~0u : (1u << count) - 1;
  }

  // Words [first, first + count) of a line of `length` values. A null line is all zeros.
  static GPUOPS_INLINE void copy_pairs(float* to, const BFloat16* line, int64_t first,
                                       int64_t count, int64_t length) {
    for (int64_t i = 0, at = 2 * first; i < count; i += 16, at += 32) {
      const __m512i words =
          line ? _mm512_maskz_loadu_epi16(first_lanes(length - at), line + at) : __m512i{};
      _mm512_mask_storeu_epi32(to + i, first_lanes(count - i), words);
    }
  }

  static GPUOPS_INLINE void zip_pairs(float* to, const BFloat16* even, const BFloat16* odd,
                                      int64_t first, int64_t count) {
    int64_t i = 0;
    for (; even && odd && i + 32 <= count; i += 32) {
      using Values = Vector<uint16_t>;
      const auto low = load_bits<Values>(even + first + i),
                 high = load_bits<Values>(odd + first + i);
      store_bits(to + i, interleave<0>(low, high, std::make_index_sequence<32>()));
      store_bits(to + i + 16, interleave<16>(low, high, std::make_index_sequence<32>()));
    }
    for (; i < count; i += 16) {
      const auto lanes = static_cast<__mmask16>(first_lanes(count - i));
      Vector<uint32_t> halves[2] = {};
      for (int h = 0; h < 2; ++h) {
        if (const BFloat16* line = h ? odd : even) {
          const __m256i values = _mm256_maskz_loadu_epi16(lanes, line + first + i);
          halves[h] = (Vector<uint32_t>)_mm512_maskz_cvtepu16_epi32(lanes, values);
        }
      }
      _mm512_mask_storeu_epi32(to + i, lanes, (__m512i)(halves[0] | halves[1] << 16));
    }
  }
};

}  // namespace
}  // namespace gpuops::cpu

#include "cpu/simd/target_end.h"

void gpuops::cpu::multiply_bfloat16_pairs(const Product& product) {
  multiply_packed_as<Pairs>(product);
}
#endif
