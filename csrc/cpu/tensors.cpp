#include "tensors.h"

#include <ATen/Parallel.h>

#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "threads.h"

namespace fedrf::cpu {

Matrix view(const Tensor& tensor, int64_t set) {
  TORCH_CHECK(tensor.is_cpu() && tensor.dim() >= 2, "fedrf: expected a matrix on the CPU, got ", tensor.sizes());
  const auto type = tensor.scalar_type();
  TORCH_CHECK(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf, "fedrf: no CPU kernel for ", type);
  const Dtype dtype = type == at::kFloat ? Dtype::kFloat32 : type == at::kHalf ? Dtype::kFloat16 : Dtype::kBFloat16;
  const char* first = static_cast<const char*>(tensor.const_data_ptr()) + set * tensor.stride(0) * tensor.itemsize();
  return {const_cast<char*>(first), dtype, tensor.stride(-2), tensor.stride(-1)};
}

void prefer_huge_pages(const Tensor& fresh) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(fresh.const_data_ptr());
  const uintptr_t begin = (start + kHuge - 1) / kHuge * kHuge, end = (start + fresh.nbytes()) / kHuge * kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

int64_t num_threads() { return at::get_num_threads(); }

void run_tasks(int64_t count, double work, c10::function_ref<void(int64_t)> task) {
  const int64_t wanted = std::min<double>(work / kWorkPerThread, count);
  if (wanted < 2 || at::in_parallel_region()) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min(wanted, num_threads()), 1, [&](int64_t, int64_t) {
    for (int64_t index; (index = next++) < count;) task(index);
  });
}

}  // namespace fedrf::cpu
