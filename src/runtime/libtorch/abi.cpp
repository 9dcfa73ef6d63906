#include "runtime/libtorch/abi.h"

#include <dlfcn.h>

namespace hotpass::runtime {
namespace {

class Library {
public:
  explicit Library(const char* name) : name_(name), handle_(dlopen(name, RTLD_NOW | RTLD_NOLOAD)) {
    HOTPASS_CHECK(handle_ != nullptr, name, " is not loaded; import torch first");
  }

  template <class Function> void find(Function*& function, const std::string& symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol.c_str()));
    HOTPASS_CHECK(function != nullptr, name_, " has no ", symbol,
                  "; Hotpass needs torch 2.11 or later");
  }

  int32_t number(const std::string& name) const {
    int32_t (*function)() = nullptr;
    find(function, "aoti_torch_" + name);
    return function();
  }

  AtenMatmuls matmuls(std::string_view device) const {
    AtenMatmuls found{};
    find(found.mm_out, str("aoti_torch_", device, "_mm_out"));
    find(found.bmm_out, str("aoti_torch_", device, "_bmm_out"));
    find(found.addmm_out, str("aoti_torch_", device, "_addmm_out"));
    return found;
  }

private:
  const char* name_;
  void* handle_;
};

#define FIND(prefix, name) library.find(found.name, prefix #name)

Abi load() {
  Library library("libtorch_cpu.so");
  Abi found{};
  FIND("aoti_torch_", delete_tensor_object);
  FIND("aoti_torch_", new_tensor_handle);
  FIND("aoti_torch_", is_defined);
  FIND("aoti_torch_", get_data_ptr);
  FIND("aoti_torch_", get_dim);
  FIND("aoti_torch_", get_sizes);
  FIND("aoti_torch_", get_strides);
  FIND("aoti_torch_", get_storage_size);
  FIND("aoti_torch_", get_dtype);
  FIND("aoti_torch_", get_layout);
  FIND("aoti_torch_", get_device_type);
  FIND("aoti_torch_", get_device_index);
  FIND("aoti_torch_", empty_strided);
  FIND("aoti_torch__", reinterpret_tensor);
  FIND("aoti_torch_", scalar_to_tensor_float64);
  library.find(found.copy, "aoti_torch_copy_");
  FIND("torch_", from_blob);
  FIND("torch_", parallel_for);
  FIND("torch_", get_num_threads);
  FIND("torch_", call_dispatcher);
  FIND("torch_", new_list_reserve_size);
  FIND("torch_", list_push_back);
  FIND("torch_", new_string_handle);
  FIND("aoti_", record_function_start);
  FIND("aoti_", record_function_end);
  found.matmuls = library.matmuls("cpu");

  std::ranges::transform(kDTypes, found.dtypes, [&](const DTypeInfo& dtype) {
    return library.number(str("dtype_", dtype.torch_name));
  });
  found.cpu = library.number("device_type_cpu");
  found.cuda = library.number("device_type_cuda");
  found.strided = library.number("layout_strided");
  return found;
}

CudaAbi load_cuda() {
  Library library("libtorch_cuda.so");
  CudaAbi found{};
  FIND("aoti_torch_", create_cuda_guard);
  FIND("aoti_torch_", cuda_guard_set_index);
  FIND("aoti_torch_", delete_cuda_guard);
  FIND("aoti_torch_", get_current_cuda_stream);
  FIND("aoti_torch_cuda_caching_allocator_", raw_alloc);
  FIND("aoti_torch_cuda_caching_allocator_", raw_delete);
  found.matmuls = library.matmuls("cuda");
  return found;
}

std::span<const int64_t> per_axis(const Tensor& tensor, Status (*get)(Handle, int64_t**)) {
  int64_t rank = 0;
  int64_t* values = nullptr;
  check(abi().get_dim(tensor.get(), &rank) | get(tensor.get(), &values), "describe a tensor");
  return {values, static_cast<size_t>(rank)};
}

} // namespace

const Abi& abi() {
  static const Abi found = load();
  return found;
}

const CudaAbi& cuda_abi() {
  static const CudaAbi found = load_cuda();
  return found;
}

ProfiledSpan profile_as(const char* name) {
  Handle handle = nullptr;
  check(abi().record_function_start(name, nullptr, nullptr, 0, &handle), "tell its profiler");
  return ProfiledSpan(handle);
}

void parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  check(abi().parallel_for(0, count, 1, body, context), "run on its threads");
}

int thread_count() {
  uint32_t threads = 1;
  abi().get_num_threads(&threads);
  return static_cast<int>(threads);
}

Tensor wrap_memory(void* data, DType dtype, Device device, std::span<const int64_t> sizes,
                   std::span<const int64_t> strides) {
  Handle handle = nullptr;
  check(abi().from_blob(
            data, std::ssize(sizes), sizes.data(), strides.data(), 0, abi().code(dtype),
            abi().code(device), device.cuda, &handle, abi().strided, nullptr, 0,
            [](void*, void*) {}, nullptr),
        "wrap memory in a tensor");
  return Tensor(handle);
}

Tensor share(const Tensor& tensor) {
  Handle handle = nullptr;
  check(abi().new_tensor_handle(tensor.get(), &handle), "share a tensor");
  return Tensor(handle);
}

void* data_of(const Tensor& tensor) {
  void* data = nullptr;
  check(abi().get_data_ptr(tensor.get(), &data), "give the address of a tensor");
  return data;
}

std::span<const int64_t> sizes_of(const Tensor& tensor) {
  return per_axis(tensor, abi().get_sizes);
}
std::span<const int64_t> strides_of(const Tensor& tensor) {
  return per_axis(tensor, abi().get_strides);
}

} // namespace hotpass::runtime
