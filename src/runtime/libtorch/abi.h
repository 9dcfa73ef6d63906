#pragma once

#include <memory>

#include "ir/type.h"

/// Libtorch's stable C interface, found in the libraries that Python has already loaded. One binary
/// thus serves every release from 2.11 on, and builds without torch.
namespace hotpass::runtime {

struct Opaque;
using Handle = Opaque*;
/// Nonzero if libtorch threw. Older releases only log what.
using Status = int32_t;
/// An argument or a result on the dispatcher's stack.
using Word = uint64_t;

/// The matmuls of one kind of device.
struct AtenMatmuls {
  Status (*mm_out)(Handle out, Handle a, Handle b);
  Status (*bmm_out)(Handle out, Handle a, Handle b);
  Status (*addmm_out)(Handle out, Handle bias, Handle a, Handle b, double beta, double alpha);
};

struct Abi {
  Status (*delete_tensor_object)(Handle);
  Status (*new_tensor_handle)(Handle, Handle*);
  Status (*is_defined)(Handle, bool*);
  Status (*get_data_ptr)(Handle, void**);
  Status (*get_dim)(Handle, int64_t*);
  Status (*get_sizes)(Handle, int64_t**);
  Status (*get_strides)(Handle, int64_t**);
  Status (*get_storage_size)(Handle, int64_t*);
  Status (*get_dtype)(Handle, int32_t*);
  Status (*get_layout)(Handle, int32_t*);
  Status (*get_device_type)(Handle, int32_t*);
  Status (*get_device_index)(Handle, int32_t*);
  Status (*empty_strided)(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                          int32_t device_type, int32_t device_index, Handle*);
  Status (*reinterpret_tensor)(Handle, int64_t rank, const int64_t* sizes, const int64_t* strides,
                               int64_t offset, Handle*);
  Status (*from_blob)(void* data, int64_t rank, const int64_t* sizes, const int64_t* strides,
                      int64_t offset, int32_t dtype, int32_t device_type, int32_t device_index,
                      Handle*, int32_t layout, const uint8_t* metadata, int64_t metadata_size,
                      void (*deleter)(void*, void*), void* context);
  Status (*copy)(Handle to, Handle from, int32_t non_blocking);
  Status (*scalar_to_tensor_float64)(double, Handle*);
  Status (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                         void (*body)(int64_t, int64_t, void*), void* context);
  Status (*get_num_threads)(uint32_t*);
  Status (*call_dispatcher)(const char* name, const char* overload, Word* stack, uint64_t version);
  Status (*new_list_reserve_size)(size_t, Handle*);
  Status (*list_push_back)(Handle, Word);
  Status (*new_string_handle)(const char*, size_t, Handle*);
  Status (*record_function_start)(const char* name, Handle keywords, const Handle* inputs,
                                  uint64_t count, Handle*);
  Status (*record_function_end)(Handle);
  AtenMatmuls matmuls;

  // Torch's numbers for its enumerations.
  int32_t dtypes[std::size(kDTypes)];
  int32_t cpu, cuda, strided;

  int32_t code(DType dtype) const { return dtypes[static_cast<int>(dtype)]; }
  int32_t code(Device device) const { return device.is_cuda() ? cuda : cpu; }
};

struct CudaAbi {
  Status (*create_cuda_guard)(int32_t device, Handle*);
  Status (*cuda_guard_set_index)(Handle, int32_t device);
  Status (*delete_cuda_guard)(Handle);
  Status (*get_current_cuda_stream)(int32_t device, void** stream);
  Status (*raw_alloc)(uint64_t bytes, void**);
  Status (*raw_delete)(void*);
  AtenMatmuls matmuls;
};

const Abi& abi();
const CudaAbi& cuda_abi();

inline void check(Status status, const char* action) {
  HOTPASS_CHECK(status == 0, "torch failed to ", action);
}

struct DeleteTensor {
  void operator()(Handle handle) const { abi().delete_tensor_object(handle); }
};
/// One reference to a tensor.
using Tensor = std::unique_ptr<Opaque, DeleteTensor>;

struct EndSpan {
  void operator()(Handle handle) const { abi().record_function_end(handle); }
};
/// Work on the host that `torch.profiler` shows under a name, until this is destroyed.
using ProfiledSpan = std::unique_ptr<Opaque, EndSpan>;
ProfiledSpan profile_as(const char* name);

/// A `cpu::ParallelFor` on torch's threads.
void parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context);

/// How many threads torch works with.
int thread_count();

/// A tensor over memory that it does not keep alive.
Tensor wrap_memory(void* data, DType dtype, Device device, std::span<const int64_t> sizes,
                   std::span<const int64_t> strides);
Tensor share(const Tensor& tensor);
void* data_of(const Tensor& tensor);
std::span<const int64_t> sizes_of(const Tensor& tensor);
std::span<const int64_t> strides_of(const Tensor& tensor);

} // namespace hotpass::runtime
